"""A checkpoint's tensors by the model's names for them, each checked as it is read."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, cast

import torch
from torch import Tensor

from headrace.errors import ModelError
from headrace.ops.grouped import Array, FloatType, as_float32
from headrace.store.gguf.header import is_gguf
from headrace.weights.files import WeightFiles
from headrace.weights.formats.method import FLOATS
from headrace.weights.gguf import GgufFiles

_BITS = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8}


class NamedTensors:
    def __init__(
        self, files: Sequence[Path], renames: Mapping[str, str], mapped: bool = True
    ) -> None:
        in_gguf = is_gguf(files[0])
        self.files = GgufFiles(files) if in_gguf else WeightFiles(files, mapped)
        # What says which tensors there must be.
        self.description = "its metadata" if in_gguf else "config.json"
        self._types: dict[str, str] = {}
        # From our name for a tensor to the stored one.
        self.stored = {name: name for name in self.files.homes}
        for pattern, ours in renames.items():
            for name, stored in list(self.stored.items()):
                self.stored.setdefault(re.sub(pattern, ours, name, count=1), stored)

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> Tensor:
        return self.files.tensor(self.stored[name])

    def type_of(self, name: str) -> str:
        if name not in self._types:
            self._types[name] = _type_of(self[name])
        return self._types[name]

    def tensor(
        self, name: str, types: Sequence[str], shapes: Collection[tuple[int, ...]] = ()
    ) -> Tensor:
        tensor = self[name]
        if shapes and tuple(tensor.shape) not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            problem = f"has shape {list(tensor.shape)}, but {self.description} calls for {wanted}"
            self.refuse(name, problem)
        if _type_of(tensor) not in types:
            self.refuse(name, f"is {tensor.dtype}; it must be {' or '.join(types)}")
        return tensor

    def array(
        self, name: str, types: Sequence[str], shapes: Collection[tuple[int, ...]] = ()
    ) -> Array:
        return _as_array(self.tensor(name, types, shapes))

    def float32(self, name: str) -> Array:
        """Through numpy, since torch would wake threads that compete with the kernels'."""
        tensor = self.tensor(name, FLOATS)
        return as_float32(_as_array(tensor), cast(FloatType, _type_of(tensor)))

    def refuse(self, name: str, problem: str) -> NoReturn:
        stored = self.stored[name]
        raise ModelError(f"in {self.files.homes[stored]}, the tensor {stored} {problem}")


def _type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _as_array(tensor: Tensor) -> Array:
    return tensor.contiguous().view(_BITS.get(tensor.dtype, tensor.dtype)).numpy()
