"""A weight that another program has quantized, in one form for every kind of file.

    weight = scale * factor * (code - zero) + minimum * its own factor

With neither zeros nor minimums, a code stands for a level of its kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
# numpy lacks bfloat16, so those arrays hold its bits. An exponent is a float32's, in a byte.
FloatType = Literal["float32", "float16", "bfloat16", "exponent"]
_ROWS_BYTES = 2**20


class Codes(NamedTuple):
    name: str
    # Consecutive inputs that share the factors.
    group: int
    levels: tuple[float, ...]

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1


def _float8(code: int) -> float:
    exponent, mantissa = code >> 3 & 15, code & 7
    size = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa / 512
    return -size if code & 128 else size


# By their bits.
INTEGERS = {
    bits: Codes(f"codes{bits}", group, tuple(range(-(2**bits) // 2, 2**bits // 2)))
    for bits, group in {2: 16, 3: 16, 4: 32, 5: 32, 6: 16, 8: 32}.items()
}
UNEVEN4 = Codes(
    "uneven4", 32, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)
FLOAT4 = Codes("float4", 32, (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
FLOAT8 = Codes("float8", 32, tuple(map(_float8, range(256))))


class Scheme(NamedTuple):
    codes: Codes
    # Of the scales, and of the shifts.
    type: FloatType
    shift: Literal["none", "zeros", "minimums"] = "none"
    has_factors: bool = False


class GroupedRows(NamedTuple):
    """Each array has a row for each output."""

    # A byte for each input.
    codes: Array
    # A number for each block.
    scales: Array
    shifts: Array | None = None
    # A signed byte for each group.
    factors: Array | None = None
    shift_factors: Array | None = None


@dataclass(frozen=True, eq=False)
class Grouped:
    """Its rows are read on demand, a few at a time, since a byte for each code would be large."""

    scheme: Scheme
    outputs: int
    # For each of the file's inputs, the block whose scale it has. A block's may lie anywhere.
    blocks: Array
    read: Callable[[Array], GroupedRows]
    # Those of the file's inputs that are wanted.
    inputs: range

    def pieces(self, unit: int = 1) -> list[Array]:
        """Its rows, in runs that are small enough to read, each of whole units."""
        step = max(1, _ROWS_BYTES // len(self.blocks) // unit) * unit
        return np.split(np.arange(self.outputs), range(step, self.outputs, step))

    def with_rows(self, rows: Array) -> "Grouped":
        return replace(self, outputs=len(rows), read=lambda wanted: self.read(rows[wanted]))

    def is_like(self, other: object) -> bool:
        if not isinstance(other, Grouped):
            return False
        return self.scheme == other.scheme and np.array_equal(self.blocks, other.blocks)

    def floats(self, rows: Array) -> Array:
        scheme, inputs = self.scheme, np.array(self.inputs)
        codes, scales, shifts, factors, shift_factors = self.read(rows)

        def spread(numbers: Any, times: Array | None) -> Array:
            each = as_float32(numbers, scheme.type)[:, self.blocks[inputs]]
            return each if times is None else each * times[:, inputs // scheme.codes.group]

        codes, scales = codes[:, self.inputs.start : self.inputs.stop], spread(scales, factors)
        if scheme.shift == "zeros":
            scales *= codes - spread(shifts, None)
        elif scheme.shift == "minimums":
            scales = scales * codes + spread(shifts, shift_factors)
        else:
            scales *= np.array(scheme.codes.levels, np.float32)[codes]
        return scales


def stacked(parts: Sequence[Grouped]) -> Grouped:
    """They must be alike. Rows are read in rising order."""
    starts = list(accumulate((part.outputs for part in parts), initial=0))

    def read(rows: Array) -> GroupedRows:
        runs = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        places = zip(parts, runs, starts, strict=False)
        each = [part.read(run - start) for part, run, start in places if len(run)]
        fields: list[Any] = [
            None if arrays[0] is None else np.concatenate(arrays)
            for arrays in zip(*each, strict=True)
        ]
        return GroupedRows(*fields)

    return parts[0] if len(parts) == 1 else replace(parts[0], outputs=starts[-1], read=read)


def as_float32(numbers: Array, kind: FloatType) -> Array:
    if kind in ("bfloat16", "exponent"):
        return (numbers.astype(np.uint32) << (16 if kind == "bfloat16" else 23)).view(np.float32)
    return numbers.astype(np.float32)


def whole_as(numbers: Array, kind: FloatType) -> Array:
    """Exact for those up to 256."""
    if kind == "bfloat16":
        return (numbers.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return numbers.astype(kind)
