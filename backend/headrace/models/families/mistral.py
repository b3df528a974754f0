from typing import Any

from headrace.errors import NotTunedError
from headrace.models.blocks import Attention
from headrace.models.decoder import Decoder
from headrace.models.families import llama


def describe(config: Any) -> Decoder:
    # transformers runs such a configuration as another family, with a window on some layers only.
    if config.model_type != "mistral" or getattr(config, "layer_types", None):
        raise NotTunedError("it is a Mistral with layer_types")
    return llama.compose(config, attention)


def attention(config: Any, index: int) -> Attention:
    return llama.attention(config, index, window=config.sliding_window or 0)
