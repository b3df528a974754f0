"""Rounded weights as exports store them, the same for every back end."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.ops.grouped import FLOAT8, INTEGERS, Array, Codes, Grouped, GroupedRows, Scheme


class Format(NamedTuple):
    name: str
    # Consecutive inputs of one output that share a scale.
    group: int
    codes: Codes
    dtype: torch.dtype

    @property
    def bits(self) -> int:
        return self.codes.bits

    def shapes(self, outputs: int, inputs: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Those of the codes and of the scales. Rows are padded to whole groups."""
        groups = -(-inputs // self.group)
        return (outputs, groups * self.group * self.bits // 8), (outputs, groups)


# Each group was put through a Hadamard transform, so that inputs can be rounded to bytes after the
# same. A code is stored plus 128.
INT8_ROTATED = Format("int8_rotated", 64, INTEGERS[8], torch.uint8)
# Two codes from -8 to 7 in a byte, each plus 8, the first in the low half.
INT4 = Format("int4", 32, INTEGERS[4], torch.uint8)
# Not rotated, as exports of format 1 have it.
INT8 = Format("int8", 64, INTEGERS[8], torch.int8)
FP8 = Format("fp8", 64, FLOAT8, torch.float8_e4m3fn)
FORMATS = {each.name: each for each in (INT8_ROTATED, INT4, INT8, FP8)}
# What each value of the option `quantization` makes.
QUANTIZATIONS = {"int8": INT8_ROTATED, "int4": INT4, "fp8": FP8}


class Quantized(NamedTuple):
    """A weight is its code times its group's bfloat16 scale."""

    format: Format
    codes: Tensor
    scales: Tensor
    inputs: int

    def grouped(self) -> Grouped:
        """Of FP8, whose kernels are those for published checkpoints."""
        codes, scales = self.codes.view(torch.uint8).numpy(), self.scales.view(torch.uint16).numpy()

        def read(rows: Array) -> GroupedRows:
            return GroupedRows(codes[rows], scales[rows])

        scheme, blocks = Scheme(FLOAT8, "bfloat16"), np.arange(codes.shape[1]) // self.format.group
        return Grouped(scheme, len(codes), blocks, read, range(self.inputs))
