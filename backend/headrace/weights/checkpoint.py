"""Finds a model's weights in a checkpoint, checking each against what is expected."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from headrace.errors import InvalidOptionError, ModelError, brief
from headrace.ops.quantized import FORMATS, Quantized
from headrace.store import manifest
from headrace.weights.files import WeightFiles
from headrace.weights.sharding import Slice
from headrace.weights.spec import ExpertMatrices, Matrix, Norm, Weight, WeightMap

_log = logging.getLogger(__name__)
_WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def report_tensors(missing: Collection[str], unexpected: Collection[str]) -> None:
    def some(names: Collection[str]) -> str:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return ", ".join(map(brief, sorted(names)[:3])) + more

    if missing:
        raise ModelError(
            f"the checkpoint lacks {some(missing)}, which config.json calls for;"
            " use the configuration and weights of one model"
        )
    if unexpected:
        _log.warning(
            "Warning: the checkpoint has %s, which config.json does not call for; ignored",
            some(unexpected),
        )


def export_prefix(part: int) -> str:
    return f"layers.{part - 1}." if part else ""


def _in_an_export(name: str, weight: Weight) -> Weight:
    """There a matrix is one [outputs, inputs] tensor, under our name for it."""
    if isinstance(weight, Norm):
        return replace(weight, module=name)
    if isinstance(weight, ExpertMatrices):
        return replace(weight, stacked=f"{name}.weight")
    return replace(weight, modules={name: weight.outputs}, transposed=False, interleaved=0)


class Checkpoint:
    """Files are mapped, so only the slice that is asked for is read."""

    def __init__(self, files: Sequence[Path], weights: WeightMap) -> None:
        self._files, self._is_export = WeightFiles(files), manifest.is_fused(files[0])
        # From our name for a tensor to the stored one.
        self._stored = {name: name for name in self._files.homes}
        for pattern, ours in weights.renames.items():
            for name, stored in list(self._stored.items()):
                self._stored.setdefault(re.sub(pattern, ours, name, count=1), stored)
        self.parts = [dict(part) for part in weights.parts]
        for number, part in enumerate(self.parts if self._is_export else ()):
            part |= {n: _in_an_export(export_prefix(number) + n, each) for n, each in part.items()}

        known = {self._stored.get(name) for name in self._all_names()}
        # The weights that are another one, and so are not among the parts.
        self.ties: dict[str, str] = {}
        for name, weight in list(self.parts[0].items()):
            if isinstance(weight, Matrix) and weight.tied_to:
                self._settle_tie(name, weight, weight.tied_to)
        report_tensors(
            missing=[name for name in self._all_names() if name not in self._stored],
            unexpected=[
                n for n in self._files.homes.keys() - known if not re.search(weights.unused, n)
            ],
        )

    @property
    def is_quantized(self) -> bool:
        return any(map(self._scales_of, self._stored))

    def norm(self, norm: Norm) -> tuple[Tensor, Tensor | None]:
        weight, *bias = (self._floats(name, norm.width) for name in self._names(norm))
        return weight, bias[0] if bias else None

    def matrix(self, matrix: Matrix, wanted: Slice) -> tuple[Tensor | Quantized, Tensor | None]:
        """Stacked, as [outputs, inputs]; and its bias."""
        bias, modules = None, matrix.modules.items()
        if wanted.has_bias:
            biases = [self._floats(f"{module}.bias", size) for module, size in modules]
            bias = _sliced(matrix, biases, wanted)
        if self._scales_of(first := self._names(matrix)[0]):
            return self._quantized(matrix, first, wanted), bias
        weights = [
            self._floats(f"{module}.weight", matrix.inputs, outputs).T
            if matrix.transposed
            else self._floats(f"{module}.weight", outputs, matrix.inputs)
            for module, outputs in modules
        ]
        return _sliced(
            matrix, [each[:, _as_slice(wanted.inputs)] for each in weights], wanted
        ), bias

    def expert(self, experts: ExpertMatrices, number: int, wanted: Slice) -> Tensor | Quantized:
        each, name = experts.each, experts.stacked
        if not self._is_stacked(experts):
            return self.matrix(_numbered(each, number), wanted)[0]
        if self._scales_of(name):
            return self._quantized(each, name, wanted, number)
        weight = self._floats(name, experts.count, each.outputs, each.inputs)[number]
        return _sliced(each, [weight[:, _as_slice(wanted.inputs)]], wanted)

    def _all_names(self) -> list[str]:
        names = [
            name for part in self.parts for each in part.values() for name in self._names(each)
        ]
        return [*names, *filter(None, map(self._scales_of, names))]

    def _names(self, weight: Weight) -> list[str]:
        if isinstance(weight, Norm):
            return [f"{weight.module}.{kind}" for kind in ("weight", "bias")[: 1 + weight.centered]]
        if isinstance(weight, Matrix):
            kinds = ("weight", "bias")[: 1 + weight.bias]
            return [f"{module}.{kind}" for module in weight.modules for kind in kinds]
        if self._is_stacked(weight):
            return [weight.stacked]
        return [
            n for number in range(weight.count) for n in self._names(_numbered(weight.each, number))
        ]

    def _is_stacked(self, experts: ExpertMatrices) -> bool:
        return self._names(_numbered(experts.each, 0))[0] not in self._stored

    def _scales_of(self, name: str) -> str | None:
        scales = name.removesuffix("weight") + "scales"
        return scales if self._is_export and scales in self._stored else None

    def _settle_tie(self, name: str, matrix: Matrix, other_name: str) -> None:
        """Either name may hold the shared weights. Two that differ stay apart, as transformers'."""
        other = self.parts[0][other_name]
        assert isinstance(other, Matrix)
        if own := self._stored.get(self._names(matrix)[0]):
            stored = self._stored.setdefault(self._names(other)[0], own)
            if not self._files.tensor(stored).equal(self._files.tensor(own)):
                return
        self.parts[0][other_name] = replace(other, least_bits=matrix.least_bits)
        self.ties[name] = other_name
        del self.parts[0][name]

    def _floats(self, name: str, *shape: int) -> Tensor:
        stored = self._stored[name]
        tensor = self._files.tensor(stored)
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

    def _quantized(self, matrix: Matrix, name: str, wanted: Slice, *expert: int) -> Quantized:
        module, inputs = name.removesuffix(".weight"), wanted.inputs
        codes, scales = (self._files.tensor(f"{module}.{n}")[expert] for n in ("weight", "scales"))
        found = (codes.dtype, scales.dtype, (codes.shape, scales.shape))
        for each in FORMATS.values():
            if found == (each.dtype, torch.bfloat16, each.shapes(matrix.outputs, matrix.inputs)):
                break
        else:
            raise ModelError(
                f"the tensors of {module} fit no quantized format; export the model again"
            )
        if inputs.start % each.group:
            raise InvalidOptionError(
                f"tensor_parallel_size cuts {module} within a group of {each.group} inputs that"
                " share a scale; use another size, or the original model with --quantization"
            )
        first, last = (each.shapes(1, end) for end in (inputs.start, inputs.stop))
        codes, scales = (
            _sliced(matrix, [tensor[:, start:stop]], wanted).contiguous()
            for tensor, (_, start), (_, stop) in zip((codes, scales), first, last, strict=True)
        )
        return Quantized(each, codes, scales, len(inputs))


def _numbered(matrix: Matrix, expert: int) -> Matrix:
    return replace(matrix, modules={m.format(expert): size for m, size in matrix.modules.items()})


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _sliced(matrix: Matrix, tensors: list[Tensor], wanted: Slice) -> Tensor:
    """The wanted outputs among those of the tensors, with nothing else copied."""
    if groups := matrix.interleaved:
        sizes = [cut.size // groups for cut in matrix.output_cuts]
        sections = tensors[0].unflatten(0, (groups, -1)).split(sizes, 1)
        tensors = [share for section in sections for share in section]
    starts = list(accumulate(map(len, tensors), initial=0))
    pieces = [
        tensor[max(outputs.start - start, 0) : outputs.stop - start]
        for outputs in wanted.outputs
        for tensor, start in zip(tensors, starts, strict=False)
        if start < outputs.stop and outputs.start < start + len(tensor)
    ]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
