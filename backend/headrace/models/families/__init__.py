"""One small file for each `model_type`, each mapping its configuration onto the decoder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace import manifest
from headrace.errors import InvalidOptionError, ModelError, NotTunedError, brief
from headrace.hub import read_json
from headrace.models.architecture import Architecture
from headrace.models.configuration import load_config, understanding
from headrace.models.families import gemma3, gpt2, internlm2, llama, mistral, qwen2, qwen3
from headrace.models.fused import fused

_FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "gemma3": gemma3.describe_text_part,
    "gemma3_text": gemma3.describe,
    "gpt2": gpt2.describe,
    "internlm2": internlm2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}
# For those that transformers does not know.
_CONFIG_READERS = {"internlm2": internlm2.read_config}


def read_architecture(folder: Path) -> Architecture:
    """Reads config.json alone. Raises NotTunedError if the model is not one for the decoder."""
    raw = read_json(folder / "config.json")
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ModelError(
            f"the model has a quantization_config ({brief(method)}), and Headrace does not read"
            " such weights; use its unquantized checkpoint"
        )
    model_type = raw.get("model_type")
    if not isinstance(model_type, str):
        raise ModelError(f"the model_type in {folder / 'config.json'} is {brief(model_type)}")
    if model_type not in _FAMILIES:
        raise NotTunedError(f"its type is {brief(model_type)}")
    if manifest.keeps_source_names(folder):
        raise NotTunedError("it was exported that way")
    with understanding(folder):
        reader = _CONFIG_READERS.get(model_type)
        architecture = _FAMILIES[model_type](reader(raw) if reader else load_config(folder))
    return fused(architecture) if manifest.is_export(folder) else architecture


def check_not_quantizing(quantization: str, reason: NotTunedError) -> None:
    if quantization != "none":
        raise InvalidOptionError(
            f"quantization is {quantization!r}, which needs the tuned decoder, and the model does"
            f" not run on that since {reason}; leave the option out"
        )
