"""One small file for each `model_type`, each mapping its configuration onto the decoder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace.errors import ModelError, brief, first_line
from headrace.hub import read_json
from headrace.manifest import is_export
from headrace.models.architecture import Architecture
from headrace.models.families import gemma3, gpt2, llama, mistral
from headrace.models.fused import fused

_FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "gemma3_text": gemma3.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
}


def read_architecture(folder: Path) -> Architecture:
    """Reads config.json, and refuses a model that cannot run. It needs no weights."""
    raw = read_json(folder / "config.json")
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ModelError(
            f"the model's type is {brief(model_type)}; Headrace runs {', '.join(_FAMILIES)}"
        )
    if raw.get("quantization_config"):
        raise ModelError("the model has a quantization_config; use its unquantized checkpoint")
    from transformers import AutoConfig  # slow to import, and the checks above need no wait

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"cannot use {folder / 'config.json'}: {first_line(error)}") from error
    architecture = _FAMILIES[model_type](config)
    return fused(architecture) if is_export(folder) else architecture
