"""Widens rows of a quantized weight: those of an embedding, or all of them for a large product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.coded import Coded
from headrace.ops.cuda.kernels.weight_tiles import operands, weight_tile

_ROWS, _DEPTH = 16, 256


def dequantize(weight: Coded, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    count, width = weight.shape[0] if rows is None else len(rows), weight.form.depth
    out = weight.codes.new_empty(count, width, dtype=dtype)
    _dequantize[triton.cdiv(count, _ROWS), triton.cdiv(width, _DEPTH)](
        rows, 0 if rows is None else rows.stride(0), out, count, *operands(weight), _ROWS, _DEPTH
    )
    return out


@triton.jit(do_not_specialize=["rows", "stride", "count"])
def _dequantize(
    rows: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH
    own = tl.minimum(row, count - 1)
    if rows is not None:
        own = tl.load(rows + own * stride).to(tl.int64)
    tile = weight_tile(own, start, weights, scales, zeros, CODES, BLOCK, WIDTH, DEPTH)
    column = start + tl.arange(0, DEPTH)[None, :]
    tl.store(out + row[:, None] * WIDTH + column, tile, (row < count)[:, None] & (column < WIDTH))
