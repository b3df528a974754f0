"""A product that widens quantized weights in registers, so that only their codes are read."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.coded import Coded
from headrace.ops.cuda.kernels.weight_tiles import operands, product

# Rows, columns and bytes of depth. Few rows get narrow tiles, so that the programs fill the card.
_FEW_ROWS, _MANY_ROWS = (16, 32, 256), (64, 64, 128)


def quantized_linear(x: Tensor, weight: Coded, bias: Tensor | None) -> Tensor:
    (count, inputs), outputs = x.shape, weight.shape[0]
    out, (rows, columns, depth) = (
        x.new_empty(count, outputs),
        _FEW_ROWS if count <= 32 else _MANY_ROWS,
    )
    _quantized_linear[triton.cdiv(count, rows), triton.cdiv(outputs, columns)](
        x, bias, out, count, outputs, *operands(weight), inputs, rows, columns, depth // x.itemsize
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _quantized_linear(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own, rows = (
        tl.minimum(column, outputs - 1).to(tl.int64),
        x + tl.minimum(row, count - 1) * INPUTS,
    )
    total = product(rows, own, weights, scales, zeros, CODES, BLOCK, WIDTH, INPUTS, DEPTH)
    if bias is not None:
        total += tl.load(bias + own)[None, :]
    target = out + row[:, None] * outputs + column[None, :]
    tl.store(target, total, (row < count)[:, None] & (column < outputs)[None, :])
