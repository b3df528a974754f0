from typing import Any

from headrace.models.blocks import Attention
from headrace.models.decoder import Decoder
from headrace.models.families import llama


def describe(config: Any) -> Decoder:
    return llama.compose(config, attention)


def attention(config: Any, index: int, bias: bool = True) -> Attention:
    return llama.attention(config, index, qkv_bias=bias, window=llama.window_of(config, index))
