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


INT8 = Format("int8", 64, 8, torch.int8)
# Two codes from -8 to 7 in a byte, each plus 8, the first in the low half.
INT4 = Format("int4", 32, 4, torch.uint8)
FORMATS = {each.name: each for each in (INT8, INT4)}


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
