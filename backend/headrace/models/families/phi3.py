"""Phi-3, 3.5 and 4: a Llama whose projections are stored fused, and may rotate a part of a head."""

from typing import Any

from headrace.models.blocks import Attention, Mlp
from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.models.rope import read_rope


def describe(config: Any) -> Decoder:
    return llama.compose(config, attention, mlp)


def attention(config: Any, index: int) -> Attention:
    head_dim = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
    rope = read_rope(config.rope_parameters, head_dim, config.max_position_embeddings, partial=True)
    fused, window = (f"model.layers.{index}.self_attn.qkv_proj",), config.sliding_window or 0
    return llama.attention(config, index, qkv_modules=fused, rope=rope, window=window)


def mlp(config: Any, index: int) -> Mlp:
    return llama.mlp(config, index, in_modules=(f"model.layers.{index}.mlp.gate_up_proj",))
