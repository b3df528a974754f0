"""Hands a checkpoint's weights to a back end as they are read, or to an export."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import torch
from torch import Tensor

from headrace.errors import InvalidOptionError, ModelError
from headrace.ops.backend import Backend
from headrace.ops.grouped import Grouped
from headrace.ops.interface import Packed
from headrace.ops.quantized import INT4, QUANTIZATIONS, Quantized
from headrace.system import allocator
from headrace.weights.checkpoint import Checkpoint, Stored, export_prefix
from headrace.weights.fitting import fitted
from headrace.weights.formats import already_quantized
from headrace.weights.sharding import Shard
from headrace.weights.spec import ExpertMatrices, Matrix, Norm, Vector, Weight

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 1.0
# The rows that a matrix is multiplied with on some text. It takes an expert's number, or else 0.
_Sample = Callable[[int], Tensor]
Inputs = dict[str, _Sample]


class WeightReader:
    """Quantization and sharding are transforms of the weights. The model itself does not change."""

    def __init__(
        self, checkpoint: Checkpoint, quantization: str, backend: Backend, shard: Shard
    ) -> None:
        self._checkpoint, self._backend, self._shard = checkpoint, backend, shard
        self._name, self._format = quantization, QUANTIZATIONS.get(quantization)
        weights = (each for part in checkpoint.parts for each in part.values())
        self._has_experts = any(isinstance(each, ExpertMatrices) for each in weights)
        if self._format and checkpoint.is_published_quantized:
            raise already_quantized(quantization)
        if checkpoint.is_published_quantized:
            _log.info("The checkpoint is quantized, and its weights are used as they are")

    def packed(self) -> list[dict[str, Packed]]:
        """The largest go first, while there is the most room for the file's copy beside ours."""
        packed = [self.packed_part(number) for number in self._parts("Loading weights")]
        packed[0] |= {name: packed[0][other] for name, other in self._checkpoint.ties.items()}
        allocator.release_free_memory()
        return packed

    def packed_part(self, number: int) -> dict[str, Packed]:
        part = self._checkpoint.parts[number]
        return {name: self._pack(weight, self._keeps_floats(name)) for name, weight in part.items()}

    def exported(self, fit_on: Iterable[Inputs] | None = None) -> Iterator[dict[str, Tensor]]:
        """The tensors of each file of an export. int4 weights are fitted on each part's inputs."""
        numbers = self._parts("Calibrating" if fit_on else "Exporting")
        for number, inputs in zip(numbers, fit_on or repeat(Inputs()), strict=False):
            yield {
                f"{export_prefix(number)}{name}.{kind}": tensor.contiguous()
                for name, weight in self._checkpoint.parts[number].items()
                for kind, tensor in self._tensors(weight, inputs.get(name)).items()
                if tensor is not None
            }

    def _parts(self, doing: str) -> Iterator[int]:
        next_report, count = 0.0, len(self._checkpoint.parts)
        for number in range(count):
            if number and time.monotonic() >= next_report:
                _log.info("%s: layer %d of %d", doing, number, count - 1)
                next_report = time.monotonic() + _PROGRESS_SECONDS
            yield number

    def _keeps_floats(self, name: str) -> bool:
        """What a quantized checkpoint has left in floats stays so.

        In a mixture, a small error sends a token to another expert. The experts themselves, which
        are most of the weights, cause the least of that, and the head causes none.
        """
        return self._checkpoint.is_published_quantized or (self._has_experts and name != "head")

    def _pack(self, weight: Weight, keeps_floats: bool) -> Packed:
        if isinstance(weight, ExpertMatrices):
            biases = self._checkpoint.expert_biases(weight, self._shard.slice_of(weight.each))
            return self._backend.pack_experts(_alike(weight, self._experts(weight)), biases)
        if isinstance(weight, Vector):
            return self._backend.pack_vector(self._vector(weight))
        if isinstance(weight, Matrix):
            matrix, bias = self._matrix(weight)
            if weight.by_head:
                heads = _in_floats(matrix).unflatten(0, (-1, sum(weight.by_head)))
                keys, values = heads.split(weight.by_head, 1)
                return self._backend.pack_heads(keys.mT), self._backend.pack_heads(values)
            if isinstance(matrix, list):
                return self._backend.pack_parts(matrix, bias)
            if (weight.least_bits == 16 or keeps_floats) and isinstance(matrix, Tensor):
                return self._backend.pack_exactly(matrix, bias)
            return self._backend.pack_matrix(matrix, bias)
        stored, bias = self._checkpoint.norm(weight)
        factors, bias = (stored.float() + weight.offset) * weight.scale, _times(bias, weight.scale)
        return self._backend.pack_norm(factors, bias, weight.eps, weight.centered)

    def _tensors(self, weight: Weight, sample: _Sample | None) -> dict[str, Tensor | None]:
        if isinstance(weight, ExpertMatrices):
            each = [_as_stored(matrix) for matrix in self._experts(weight, sample)]
            biases = self._checkpoint.expert_biases(weight, self._shard.slice_of(weight.each))
            return {kind: torch.stack([one[kind] for one in each]) for kind in each[0]} | {
                "bias": biases
            }
        if isinstance(weight, Vector):
            return {"weight": self._vector(weight)}
        if isinstance(weight, Norm) and not weight.module:
            return {}
        read = (
            self._checkpoint.norm(weight)
            if isinstance(weight, Norm)
            else self._matrix(weight, sample)
        )
        return {**_as_stored(read[0]), "bias": read[1]}

    def _vector(self, vector: Vector) -> Tensor:
        return self._checkpoint.vector(vector, self._shard.shares_of(vector.cuts, vector.shape[0]))

    def _experts(self, experts: ExpertMatrices, sample: _Sample | None = None) -> Iterator[Stored]:
        wanted = self._shard.slice_of(experts.each)
        for number in range(experts.count):
            weight = self._checkpoint.expert(experts, number, wanted)
            yield self._quantized(experts.each, weight, sample(number) if sample else None)

    def _matrix(
        self, matrix: Matrix, sample: _Sample | None = None
    ) -> tuple[Stored, Tensor | None]:
        weight, bias = self._checkpoint.matrix(matrix, self._shard.slice_of(matrix))
        return self._quantized(matrix, weight, sample(0) if sample else None), bias

    def _quantized(self, matrix: Matrix, weight: Stored, inputs: Tensor | None) -> Stored:
        if self._format is None or isinstance(weight, Grouped | list):
            return weight
        is_enough = self._format.bits >= matrix.least_bits
        wanted = self._format if is_enough else QUANTIZATIONS.get(f"int{matrix.least_bits}")
        if isinstance(weight, Tensor) and wanted is INT4 and inputs is not None:
            return fitted(weight, inputs, self._backend.quantize)
        if isinstance(weight, Tensor):
            return self._backend.quantize(weight, wanted) if wanted else weight
        if not wanted or weight.format.codes != wanted.codes:
            raise InvalidOptionError(
                f"quantization is {self._name!r}, but this export is"
                f" {weight.format.name.partition('_')[0]} already; leave the option out, or start"
                " from the original model"
            )
        return weight


def _alike(
    experts: ExpertMatrices, weights: Iterable[Stored]
) -> Iterator[Tensor | Quantized | Grouped]:
    kinds = set()
    for number, weight in enumerate(weights):
        kinds.add(weight.scheme if isinstance(weight, Grouped) else None)
        if isinstance(weight, list) or len(kinds) > 1:
            module = next(iter(experts.each.modules)).format(number)
            raise ModelError(
                f"{module} is quantized otherwise than the matrices beside it; use a checkpoint"
                " in which a layer's experts are all quantized alike"
            )
        yield weight


def _in_floats(weight: Stored) -> Tensor:
    if isinstance(weight, Grouped):
        return torch.cat([torch.from_numpy(weight.floats(rows)) for rows in weight.pieces()])
    assert isinstance(weight, Tensor)  # it is one module, which we never quantize
    return weight


def _times(bias: Tensor | None, scale: float) -> Tensor | None:
    return None if bias is None else bias.float() * scale


def _as_stored(weight: Stored) -> dict[str, Tensor]:
    if isinstance(weight, Quantized):
        return {"weight": weight.codes, "scales": weight.scales}
    assert isinstance(weight, Tensor)  # a quantized checkpoint is exported as it is
    return {"weight": weight}
