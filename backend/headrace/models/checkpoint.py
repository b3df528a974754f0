"""Reads tensors from safetensors files one at a time, checking each against what is expected."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.errors import ModelError, first_line
from headrace.models.architecture import Architecture, MatrixSource, Source

_WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Checkpoint:
    def __init__(self, files: Sequence[Path], architecture: Architecture) -> None:
        self._prefix = architecture.prefix
        self._norms_have_bias = architecture.layer_norm
        self._files: dict[str, Path] = {}
        for file in files:
            with _open(file) as tensors:
                self._files.update(dict.fromkeys(tensors.keys(), file))

    def _tensor(self, name: str, *shape: int) -> Tensor:
        stored = name if name in self._files else name.removeprefix(self._prefix)
        if stored not in self._files:
            raise ModelError(f"the checkpoint has no tensor {name}, which config.json calls for")
        # Opened anew each time: pages of a file that stayed mapped would count as resident.
        with _open(self._files[stored]) as tensors:
            tensor: Tensor = tensors.get_tensor(stored)
        if tensor.shape != shape:
            raise ModelError(
                f"the tensor {stored} has shape {list(tensor.shape)},"
                f" but config.json calls for {list(shape)}"
            )
        if tensor.dtype not in _WEIGHT_TYPES:
            raise ModelError(
                f"the tensor {stored} is {tensor.dtype}; use float32, float16 or bfloat16 weights"
            )
        return tensor

    def read(self, source: Source) -> tuple[Tensor, Tensor | None]:
        """A weight and its bias. A matrix comes stacked, as [outputs, inputs]."""
        if isinstance(source, MatrixSource):
            return self._matrix(source)
        weight = self._tensor(f"{source.module}.weight", source.width)
        has_bias = self._norms_have_bias
        return weight, self._tensor(f"{source.module}.bias", source.width) if has_bias else None

    def _matrix(self, source: MatrixSource) -> tuple[Tensor, Tensor | None]:
        weights, biases = [], []
        for module, outputs in source.modules.items():
            if source.transposed:
                weights.append(self._tensor(f"{module}.weight", source.inputs, outputs).T)
            else:
                weights.append(self._tensor(f"{module}.weight", outputs, source.inputs))
            if source.bias:
                biases.append(self._tensor(f"{module}.bias", outputs))
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        return weight, torch.cat(biases) if biases else None


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {file}: {first_line(error)}; fetch it again") from error
