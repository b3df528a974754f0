from dataclasses import replace
from typing import Any

from headrace.models.blocks import Attention
from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.weights.spec import Norm


def describe(config: Any) -> Decoder:
    return llama.compose(
        config,
        lambda config, index: attention(config, index, window=llama.window_of(config, index)),
    )


def attention(config: Any, index: int, norm_offset: float = 0.0, **changes: Any) -> Attention:
    plain = llama.attention(config, index, config.attention_bias, **changes)

    def norm(part: str) -> Norm:
        module = f"model.layers.{index}.self_attn.{part}_norm"
        return Norm(module, plain.head_dim, config.rms_norm_eps, offset=norm_offset)

    return replace(plain, head_norms=(norm("q"), norm("k")))
