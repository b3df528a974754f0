from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Sizes:
    dtype: torch.dtype
    # Settings of a LlamaConfig: the model that is timed, and the one that is checked.
    model: dict[str, Any]
    checked_model: dict[str, Any]
    checked_prompts: tuple[int, ...]
    checked_tokens: int
    step_tokens: int
    probe_bytes: int
    probe_side: int
    attention_tokens: int
    # Prompt tokens and new tokens.
    stream: tuple[int, int]
    streams: int
    batch: tuple[int, int]
    prompt: int
    million: int
    repeats: int


def _llama(width: int, hidden: int, layers: int, heads: int, kv: int, vocab: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocab,
        "max_position_embeddings": 2**20,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
        "eos_token_id": None,
    }


FULL = Sizes(
    dtype=torch.bfloat16,
    model=_llama(4096, 14336, 32, 32, 8, 128256),  # Llama-3.1-8B
    checked_model=_llama(1024, 2048, 3, 8, 2, 5000),
    checked_prompts=(1, 15, 16, 17, 130, 700, 3000),
    checked_tokens=40,
    step_tokens=8192,
    probe_bytes=2**32,
    probe_side=8192,
    attention_tokens=16384,
    stream=(32, 512),
    streams=256,
    batch=(512, 512),
    prompt=262144,
    million=1000000,
    repeats=10,
)
_TINY = _llama(32, 32, 1, 2, 1, 50)
TOY = Sizes(
    dtype=torch.float16,
    model=_TINY,
    checked_model=_TINY,
    checked_prompts=(1, 5),
    checked_tokens=3,
    step_tokens=4,
    probe_bytes=2**16,
    probe_side=32,
    attention_tokens=26,
    stream=(2, 3),
    streams=2,
    batch=(2, 2),
    prompt=9,
    million=13,
    repeats=1,
)
