"""StarCoder2: a Llama with LayerNorm, biases, a sliding window and an MLP that has no gate."""

from typing import Any

from headrace.models.blocks import Attention, Mlp, activation_named
from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.weights.spec import Norm


def describe(config: Any) -> Decoder:
    return llama.compose(config, attention, mlp, norm)


def attention(config: Any, index: int) -> Attention:
    bias, window = config.use_bias, config.sliding_window or 0
    return llama.attention(config, index, qkv_bias=bias, out_bias=bias, window=window)


def mlp(config: Any, index: int) -> Mlp:
    prefix = f"model.layers.{index}.mlp"
    return llama.mlp(
        config,
        index,
        gated=False,
        in_modules=(f"{prefix}.c_fc",),
        out_module=f"{prefix}.c_proj",
        bias=config.use_bias,
        activation=activation_named(config.hidden_act),
    )


def norm(config: Any, module: str) -> Norm:
    return Norm(module, config.hidden_size, config.norm_epsilon, centered=True)
