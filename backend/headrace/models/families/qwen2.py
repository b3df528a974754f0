from dataclasses import replace
from typing import Any

from headrace.models.architecture import Architecture, LayerSource
from headrace.models.families import llama


def describe(config: Any) -> Architecture:
    def layer(index: int, kind: str) -> LayerSource:
        plain = llama.layer(config, index, config.rope_parameters)
        return replace(
            plain, qkv=replace(plain.qkv, bias=True), window=llama.window_of(config, kind)
        )

    layers = [layer(index, kind) for index, kind in enumerate(config.layer_types)]
    return llama.around(config, layers, config.hidden_act)
