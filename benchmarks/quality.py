"""How far a side's predictions are from those of transformers in float32."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer


class Quality(NamedTuple):
    kl: float
    perplexity: float


def english(model: str | Path, tokens: int) -> list[int]:
    """The reference manual that comes with Python."""
    text = "\n".join(topics[name] for name in sorted(topics))
    return Tokenizer(Source.named(model)).encode(text[: 10 * tokens])[:tokens]


class Judge:
    def __init__(self, folder: Path, tokens: int) -> None:
        self.token_ids = english(folder, tokens)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.inference_mode():
            self._expected = model(torch.tensor([self.token_ids])).logits[0].log_softmax(-1)

    def judge(self, logits: Tensor) -> Quality:
        logprobs, following = logits.log_softmax(-1), self.token_ids[1:]
        kl = (self._expected.exp() * (self._expected - logprobs)).sum(-1).mean()
        return Quality(float(kl), float((-logprobs[range(len(following)), following].mean()).exp()))
