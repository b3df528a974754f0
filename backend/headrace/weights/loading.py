"""Hands a checkpoint's weights to a back end as they are read, or to an export."""

import logging
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.errors import InvalidOptionError
from headrace.ops.backend import Backend
from headrace.ops.interface import Packed
from headrace.ops.quantized import QUANTIZATIONS, Quantized
from headrace.weights.checkpoint import Checkpoint, export_prefix
from headrace.weights.sharding import Shard
from headrace.weights.spec import ExpertMatrices, Matrix, Norm, Weight

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 1.0


class WeightReader:
    """Quantization and sharding are transforms of the weights. The model itself does not change."""

    def __init__(
        self, checkpoint: Checkpoint, quantization: str, backend: Backend, shard: Shard
    ) -> None:
        self._checkpoint, self._backend, self._shard = checkpoint, backend, shard
        self._format = QUANTIZATIONS.get(quantization)

    def packed(self) -> list[dict[str, Packed]]:
        """The largest go first, while there is the most room for the file's copy beside ours."""
        packed, next_report, parts = [], 0.0, self._checkpoint.parts
        for number, part in enumerate(parts):
            if number and time.monotonic() >= next_report:
                _log.info("Loading weights: layer %d of %d", number, len(parts) - 1)
                next_report = time.monotonic() + _PROGRESS_SECONDS
            packed.append({name: self._pack(weight) for name, weight in part.items()})
        packed[0] |= {name: packed[0][other] for name, other in self._checkpoint.ties.items()}
        return packed

    def exported(self) -> Iterator[dict[str, Tensor]]:
        """The tensors of each file of an export."""
        for number, part in enumerate(self._checkpoint.parts):
            yield {
                f"{export_prefix(number)}{name}.{kind}": tensor.contiguous()
                for name, weight in part.items()
                for kind, tensor in self._tensors(weight).items()
                if tensor is not None
            }

    def _pack(self, weight: Weight) -> Packed:
        if isinstance(weight, ExpertMatrices):
            return self._backend.pack_experts(self._experts(weight))
        if isinstance(weight, Matrix):
            return self._backend.pack_matrix(*self._matrix(weight))
        stored, bias = self._checkpoint.norm(weight)
        factors, bias = (stored.float() + weight.offset) * weight.scale, _times(bias, weight.scale)
        return self._backend.pack_norm(factors, bias, weight.eps, weight.centered)

    def _tensors(self, weight: Weight) -> dict[str, Tensor | None]:
        if isinstance(weight, ExpertMatrices):
            each = [_as_stored(matrix) for matrix in self._experts(weight)]
            return {kind: torch.stack([one[kind] for one in each]) for kind in each[0]}
        read = self._checkpoint.norm(weight) if isinstance(weight, Norm) else self._matrix(weight)
        return {**_as_stored(read[0]), "bias": read[1]}

    def _experts(self, experts: ExpertMatrices) -> Iterator[Tensor | Quantized]:
        wanted = self._shard.slice_of(experts.each)
        for number in range(experts.count):
            yield self._quantized(experts.each, self._checkpoint.expert(experts, number, wanted))

    def _matrix(self, matrix: Matrix) -> tuple[Tensor | Quantized, Tensor | None]:
        weight, bias = self._checkpoint.matrix(matrix, self._shard.slice_of(matrix))
        return self._quantized(matrix, weight), bias

    def _quantized(self, matrix: Matrix, weight: Tensor | Quantized) -> Tensor | Quantized:
        if self._format is None:
            return weight
        bits = max(matrix.least_bits, self._format.bits)
        wanted = next((each for each in QUANTIZATIONS.values() if each.bits == bits), None)
        if isinstance(weight, Tensor):
            return self._backend.quantize(weight, wanted) if wanted else weight
        if weight.format.bits != bits:
            raise InvalidOptionError(
                f"quantization is 'int{self._format.bits}', but this export is"
                f" int{weight.format.bits} already; leave the option out, or start from the"
                " original model"
            )
        return weight


def _times(bias: Tensor | None, scale: float) -> Tensor | None:
    return None if bias is None else bias.float() * scale


def _as_stored(weight: Tensor | Quantized) -> dict[str, Tensor]:
    if isinstance(weight, Quantized):
        return {"weight": weight.codes, "scales": weight.scales}
    return {"weight": weight}
