"""What the readers of quantized checkpoints share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import numpy as np

from headrace.errors import ModelError, brief
from headrace.ops.grouped import (
    FLOAT8,
    INTEGERS,
    Array,
    Codes,
    FloatType,
    Grouped,
    GroupedRows,
    Scheme,
    as_float32,
    whole_as,
)

FLOATS = ("float32", "float16", "bfloat16")
FLOAT8_TYPE = "float8_e4m3fn"
# The outputs and the inputs that share a scale. 0 is all.
Tile = tuple[int, int]
BY_TENSOR, BY_CHANNEL = (0, 0), (1, 0)


class Tensors(Protocol):
    """A checkpoint's, by the names that the model has for them."""

    def __contains__(self, name: str) -> bool: ...

    def type_of(self, name: str) -> str: ...

    def array(
        self, name: str, types: Sequence[str], shapes: Collection[tuple[int, ...]] = ()
    ) -> Array:
        """A type that numpy lacks comes as its bits. With no `shapes`, any will do."""

    def refuse(self, name: str, problem: str) -> NoReturn: ...


class Module(NamedTuple):
    """One linear layer of a checkpoint."""

    tensors: Tensors
    name: str
    outputs: int
    inputs: int

    def has(self, kind: str) -> bool:
        return f"{self.name}.{kind}" in self.tensors

    def type_of(self, kind: str) -> str:
        return self.tensors.type_of(f"{self.name}.{kind}")

    def array(self, kind: str, types: Sequence[str], *shapes: tuple[int, ...]) -> Array:
        return self.tensors.array(f"{self.name}.{kind}", types, shapes)

    def refuse(self, kind: str, problem: str) -> NoReturn:
        self.tensors.refuse(f"{self.name}.{kind}", problem)

    def tile_of(self, kind: str, tiles: Sequence[Tile], transposed: bool = False) -> Tile:
        """The first that the shape of its scales fits."""
        found = self.array(kind, FLOATS).shape
        sizes = [(rows or self.outputs, columns or self.inputs) for rows, columns in tiles]
        shapes = [(-(-self.outputs // rows), -(-self.inputs // columns)) for rows, columns in sizes]
        shapes = [shape[::-1] if transposed else shape for shape in shapes]
        padded = (*found, 1, 1)[: max(2, len(found))]
        if padded not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            self.refuse(kind, f"has shape {list(found)}, but config.json calls for {wanted}")
        return sizes[shapes.index(padded)]

    def blocks(self, kind: str, size: int) -> Array:
        """Each input's block: as the tensor of this kind says, or else in runs of `size`."""
        if not self.has(kind):
            return np.arange(self.inputs) // size
        blocks, count = (
            self.array(kind, ["int32", "int64"], (self.inputs,)),
            -(-self.inputs // size),
        )
        if blocks.min() < 0 or blocks.max() >= count:
            self.refuse(kind, f"names a group outside the {count} that have scales")
        return blocks.astype(np.int64)

    def grouped(
        self,
        codes: Codes,
        read_codes: Callable[[Array], Array],
        scale_kind: str,
        tile: Tile,
        blocks: Array,
        read_zeros: Callable[[], Array] | None = None,
        transposed: bool = False,
    ) -> Grouped:
        """The zeros are read as [outputs, blocks], in the codes' own range."""
        kind, tiles = cast(FloatType, self.type_of(scale_kind)), -(-self.outputs // tile[0])
        # Read late and kept briefly, since all of a layer's experts are declared at once.
        loaded: list[tuple[Array, Array | None]] = []
        if read_zeros and (read_zeros() == len(codes.levels) // 2).all():
            read_zeros = None

        def read(rows: Array) -> GroupedRows:
            if not loaded:
                stored = self.array(scale_kind, FLOATS)
                if not np.isfinite(as_float32(stored, kind)).all():
                    self.refuse(scale_kind, "has a scale that is not finite")
                zeros = whole_as(read_zeros(), kind) if read_zeros else None
                loaded.append((stored.T if transposed else stored.reshape(tiles, -1), zeros))
            scales, zeros = loaded.pop() if rows[-1] == self.outputs - 1 else loaded[0]
            own = rows // tile[0]
            return GroupedRows(read_codes(rows), scales[own], None if zeros is None else zeros[own])

        scheme = Scheme(codes, kind, "zeros" if read_zeros else "none")
        return Grouped(scheme, self.outputs, blocks, read, range(self.inputs))

    def in_bytes(self, scale_kind: str, tiles: Sequence[Tile]) -> Grouped:
        """Its `weight` has a byte for each code."""
        tile, shape = self.tile_of(scale_kind, tiles), (self.outputs, self.inputs)
        is_float = self.type_of("weight") == FLOAT8_TYPE

        def read_codes(rows: Array) -> Array:
            codes: Array = self.array("weight", ["int8", FLOAT8_TYPE], shape)[rows].view(np.uint8)
            if is_float and (codes & 0x7F).max() == 0x7F:
                self.refuse("weight", "has a weight that is not a number")
            return codes if is_float else codes ^ 0x80

        def read_zeros() -> Array:
            wanted = self.array(scale_kind, FLOATS).shape
            zeros = self.array("weight_zero_point", ["int8"], wanted).view(np.uint8) ^ 0x80
            return zeros.reshape(-(-self.outputs // tile[0]), -1)

        return self.grouped(
            FLOAT8 if is_float else INTEGERS[8],
            read_codes,
            scale_kind,
            tile,
            self.blocks("weight_g_idx", tile[1]),
            read_zeros if self.has("weight_zero_point") and not is_float else None,
        )


class Method(ABC):
    # Matches the tensors that are of no use. Inputs and the KV cache are rounded in our own way.
    unused = r"\.((input|output|activation|kv|[qkv])_(scale|zero_point)|input_scale_ub)$"

    @abstractmethod
    def kinds(self, module: Module) -> list[str]:
        """The last parts of the names of its tensors. None if it is left unquantized."""

    @abstractmethod
    def read(self, module: Module) -> Grouped: ...

    def stacked_names(self, stack: Module) -> list[str]:
        """If it quantizes a layer's experts in one tensor, the names that this then has."""
        return []

    def read_expert(self, stack: Module, count: int, number: int) -> Grouped:
        raise NotImplementedError


def check_setting(settings: Mapping[str, Any], name: str, allowed: Sequence[object]) -> Any:
    """One that is left out has the first of those values."""
    value = allowed[0] if settings.get(name) is None else settings[name]
    if (value.lower() if isinstance(value, str) else value or allowed[0]) not in allowed:
        wanted = " or ".join(map(repr, allowed)) if allowed[0] else "none"
        raise ModelError(
            f"the model's quantization_config has {name} {brief(value)}, which Headrace does not"
            f" read; use a checkpoint with {wanted}"
        )
    return value


def group_tile(size: Any) -> Tile:
    """A size of -1 or none is the whole row."""
    return 1, max(int(size or 0), 0)


def unpacked(words: Array, bits: int) -> Array:
    """A byte for each code along the last axis. The lowest bits of a word come first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    wide = packed.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
