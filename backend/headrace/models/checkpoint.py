"""Finds an architecture's weights in a checkpoint, checking each against what is expected."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from headrace.errors import InvalidOptionError, ModelError, brief
from headrace.models.architecture import Architecture, LayerSource, MatrixSource, Source, sources_of
from headrace.models.sharding import Part
from headrace.models.weight_files import WeightFiles
from headrace.ops.quantized import FORMATS, Quantized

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


class Checkpoint:
    def __init__(self, files: Sequence[Path], architecture: Architecture) -> None:
        self._files = WeightFiles(files)
        self.architecture = architecture
        # From our name for a tensor to the stored one.
        self._stored = {name: name for name in self._files.homes}
        for theirs, ours in architecture.renamed_prefixes.items():
            for name in (name for name in self._files.homes if name.startswith(theirs)):
                self._stored.setdefault(ours + name.removeprefix(theirs), name)
        head = self._names(architecture.head) if architecture.head else []
        if architecture.tied:
            self._settle_tie(self._names(architecture.embedding)[0], head[0])

        owners: list[Architecture | LayerSource] = [self.architecture, *architecture.layers]
        needed = [n for owner in owners for s in sources_of(owner).values() for n in self._names(s)]
        unneeded = set(self._files.homes) - {self._stored.get(name) for name in (*needed, *head)}
        report_tensors(
            missing=[name for name in needed if name not in self._stored],
            unexpected=[name for name in unneeded if not re.search(architecture.unused, name)],
        )

    def read(
        self, source: Source, part: Part | None = None
    ) -> tuple[Tensor | Quantized, Tensor | None]:
        """A weight and its bias. A matrix comes stacked, as [outputs, inputs].

        Files are mapped, so only the `part` that is asked for is read.
        """
        if isinstance(source, MatrixSource):
            part = part or Part((range(source.outputs),), range(source.inputs))
            matrix = self._quantized if self._is_quantized(source) else self._matrix
            return matrix(source, part), self._bias(source, part)
        weight, *bias = (self._tensor(name, source.width) for name in self._names(source))
        return weight, bias[0] if bias else None

    def _names(self, source: Source) -> list[str]:
        if isinstance(source, MatrixSource):
            modules = list(source.modules)
            parts = ["weight"] + ["bias"] * source.bias + ["scales"] * self._is_quantized(source)
        else:
            modules, parts = [source.module], ["weight"] + ["bias"] * self.architecture.layer_norm
        return [f"{module}.{part}" for module in modules for part in parts]

    def _is_quantized(self, source: MatrixSource) -> bool:
        return source.fused and f"{next(iter(source.modules))}.scales" in self._stored

    def _settle_tie(self, embedding: str, head: str) -> None:
        """Either name may hold the shared weights. Two that differ stay apart, as transformers'."""
        if head in self._stored:
            stored = self._stored.setdefault(embedding, self._stored[head])
            if not self._files.tensor(stored).equal(self._files.tensor(self._stored[head])):
                return
        self.architecture = replace(self.architecture, head=None)

    def _tensor(self, name: str, *shape: int) -> Tensor:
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

    def _matrix(self, source: MatrixSource, part: Part) -> Tensor:
        weights = [
            self._tensor(f"{module}.weight", source.inputs, outputs).T
            if source.transposed
            else self._tensor(f"{module}.weight", outputs, source.inputs)
            for module, outputs in source.modules.items()
        ]
        columns = slice(part.inputs.start, part.inputs.stop)
        return self._stacked(source, [weight[:, columns] for weight in weights], part)

    def _bias(self, source: MatrixSource, part: Part) -> Tensor | None:
        if not (source.bias and part.has_bias):
            return None
        biases = [self._tensor(f"{module}.bias", size) for module, size in source.modules.items()]
        return self._stacked(source, biases, part)

    def _quantized(self, source: MatrixSource, part: Part) -> Quantized:
        [module], inputs = source.modules, part.inputs
        codes, scales = (self._files.tensor(f"{module}.{name}") for name in ("weight", "scales"))
        found = (codes.dtype, scales.dtype, (codes.shape, scales.shape))
        for each in FORMATS.values():
            if found == (each.dtype, torch.bfloat16, each.shapes(source.outputs, source.inputs)):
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
            self._stacked(source, [tensor[:, start:stop]], part).contiguous()
            for tensor, (_, start), (_, stop) in zip((codes, scales), first, last, strict=True)
        )
        return Quantized(each, codes, scales, len(inputs))

    def _stacked(self, source: MatrixSource, tensors: list[Tensor], part: Part) -> Tensor:
        """The part's outputs among those of the tensors, with nothing else copied."""
        if source.by_kv_head:
            shape = self.architecture
            heads = tensors[0].unflatten(0, (shape.kv_heads, -1, shape.head_dim))
            tensors = [
                own.flatten(0, 1) for kind in heads.tensor_split([-2, -1], 1) for own in kind
            ]
        starts = list(accumulate(map(len, tensors), initial=0))
        pieces = [
            tensor[max(wanted.start - start, 0) : wanted.stop - start]
            for wanted in part.outputs
            for tensor, start in zip(tensors, starts, strict=False)
            if start < wanted.stop and wanted.start < start + len(tensor)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
