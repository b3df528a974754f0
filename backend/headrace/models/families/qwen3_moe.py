from functools import partial
from typing import Any

from headrace.models.decoder import Decoder
from headrace.models.families import llama, qwen2_moe, qwen3


def describe(config: Any) -> Decoder:
    attention = partial(qwen3.attention, window=config.sliding_window or 0)
    return llama.compose(config, attention, qwen2_moe.experts_or_mlp)
