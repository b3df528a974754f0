"""Readers of quantized checkpoints. Each gives a `Grouped` weight, and none imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace.errors import InvalidOptionError, ModelError, brief
from headrace.store.hub import read_optional_json
from headrace.weights.formats.awq import Awq
from headrace.weights.formats.compressed_tensors import CompressedTensors
from headrace.weights.formats.fp8 import Fp8
from headrace.weights.formats.gptq import Gptq
from headrace.weights.formats.method import Method
from headrace.weights.formats.mxfp4 import Mxfp4

# By `quant_method`.
_METHODS: dict[str, Callable[[dict[str, Any]], Method]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def read_method(folder: Path) -> Method | None:
    """How the model's weights are quantized, if they are. It reads config.json alone."""
    config = read_optional_json(file := folder / "config.json")
    holders = (each for each in (config, config.get("text_config")) if isinstance(each, dict))
    found = (each.get("quantization_config") or each.get("compression_config") for each in holders)
    if not (settings := next(filter(None, found), None)):
        return None
    name = settings.get("quant_method") if isinstance(settings, dict) else None
    if str(name).lower() not in _METHODS:
        raise ModelError(
            f"the model's quantization_config has the method {brief(name)}, which Headrace does not"
            f" read; use a checkpoint in {', '.join(_METHODS)} or GGUF, or the unquantized one"
        )
    try:
        return _METHODS[str(name).lower()](settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the quantization_config in {file} is malformed ({error!r})") from error


def already_quantized(quantization: str) -> InvalidOptionError:
    return InvalidOptionError(
        f"quantization is {quantization!r}, but this model is quantized already; leave the option"
        " out, or start from the original model"
    )
