"""A Llama in which some layers do not rotate."""

from dataclasses import replace
from functools import partial
from typing import Any

from headrace.models.blocks import Attention
from headrace.models.decoder import Decoder
from headrace.models.families import llama


def describe(config: Any) -> Decoder:
    return llama.compose(config, attention, partial(llama.mlp, bias=config.mlp_bias))


def attention(config: Any, index: int) -> Attention:
    window = llama.window_of(config, index)
    plain = llama.attention(config, index, config.attention_bias, window=window)
    # Despite its name, it has a 1 for each layer that does rotate.
    return plain if config.no_rope_layers[index] else replace(plain, rope=None)
