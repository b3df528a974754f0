"""Integer weights as exports store them, the same for every back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.errors import InvalidOptionError


class Format(NamedTuple):
    name: str
    # Consecutive inputs of one output that share a scale.
    group: int
    bits: int
    dtype: torch.dtype

    def shapes(self, outputs: int, inputs: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Those of the codes and of the scales. Rows are padded to whole groups."""
        groups = -(-inputs // self.group)
        return (outputs, groups * self.group * self.bits // 8), (outputs, groups)


# Each group was put through a Hadamard transform, so that inputs can be rounded to bytes after the
# same. A code is stored plus 128.
INT8_ROTATED = Format("int8_rotated", 64, 8, torch.uint8)
# Two codes from -8 to 7 in a byte, each plus 8, the first in the low half.
INT4 = Format("int4", 32, 4, torch.uint8)
# Not rotated, as exports of format 1 have it.
INT8 = Format("int8", 64, 8, torch.int8)
FORMATS = {each.name: each for each in (INT8_ROTATED, INT4, INT8)}
# What each value of the option `quantization` makes.
QUANTIZATIONS = {"int8": INT8_ROTATED, "int4": INT4}


def no_quantization(name: str) -> InvalidOptionError:
    return InvalidOptionError(
        f"quantization is {name!r}, which runs on a CPU only; use the unquantized model on a GPU,"
        " or pass --device cpu"
    )


class Quantized(NamedTuple):
    """A weight is its code times its group's bfloat16 scale."""

    format: Format
    codes: Tensor
    scales: Tensor
    inputs: int
