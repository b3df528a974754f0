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
    # The share of tokens at which both find the same token the likeliest.
    same_top: float


def english(model: str | Path, tokens: int) -> list[int]:
    """The reference manual that comes with Python."""
    text = "\n".join(topics[name] for name in sorted(topics))
    return Tokenizer(Source.named(model)).encode(text[: 10 * tokens])[:tokens]


class Judge:
    def __init__(self, folder: Path, tokens: int, every: int = 1) -> None:
        """It judges the predictions after the last of `every` so many tokens."""
        *self.token_ids, last = english(folder, tokens + 1)
        self._following = [*self.token_ids, last][every::every]
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.inference_mode():
            kept = torch.arange(every - 1, tokens, every)
            logits = model(
                torch.tensor([self.token_ids]), logits_to_keep=kept, use_cache=False
            ).logits
            self._expected = logits[0].log_softmax(-1)

    def judge(self, logits: Tensor) -> Quality:
        logprobs, expected = logits.log_softmax(-1), self._expected
        kl = (expected.exp() * (expected - logprobs)).sum(-1).mean()
        perplexity = (-logprobs[range(len(logprobs)), self._following].mean()).exp()
        same_top = (logprobs.argmax(-1) == expected.argmax(-1)).float().mean()
        return Quality(float(kl), float(perplexity), float(same_top))
