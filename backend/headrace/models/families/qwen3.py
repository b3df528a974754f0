from dataclasses import replace
from typing import Any

from headrace.models.architecture import Architecture, LayerSource, NormSource
from headrace.models.families import llama


def describe(config: Any) -> Architecture:
    layers = [
        layer(config, index, config.rope_parameters) for index in range(config.num_hidden_layers)
    ]
    return llama.around(config, layers, config.hidden_act)


def layer(config: Any, index: int, rope: Any) -> LayerSource:
    name = f"model.layers.{index}.self_attn"
    return replace(
        llama.layer(config, index, rope, config.attention_bias),
        query_norm=NormSource(f"{name}.q_norm", config.head_dim),
        key_norm=NormSource(f"{name}.k_norm", config.head_dim),
        window=llama.window_of(config, config.layer_types[index]),
    )
