from dataclasses import replace
from typing import Any

from headrace.errors import NotTunedError
from headrace.models.architecture import Architecture
from headrace.models.families import llama


def describe(config: Any) -> Architecture:
    # transformers runs such a configuration as another family, with a window on some layers only.
    if config.model_type != "mistral" or getattr(config, "layer_types", None):
        raise NotTunedError("it is a Mistral with layer_types")
    window = config.sliding_window or 0
    layers = [
        replace(llama.layer(config, index, config.rope_parameters), window=window)
        for index in range(config.num_hidden_layers)
    ]
    return llama.around(config, layers, config.hidden_act)
