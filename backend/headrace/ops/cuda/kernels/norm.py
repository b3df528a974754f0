"""Add and norm, on whole rows or on each head of a row."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.operands import NormWeights


def norm(update: Tensor | None, x: Tensor, weights: NormWeights, out: Tensor) -> None:
    parts, width = x.shape[1:]
    block = triton.next_power_of_2(parts), triton.next_power_of_2(width)
    _norm[(len(x),)](
        *(update, x, out, weights.weight, weights.bias, weights.eps, x.stride(0), out.stride(0)),
        *(parts, width, *block, weights.centered),
        num_warps=min(16, max(1, block[0] * block[1] // 512)),
    )


@triton.jit(do_not_specialize=["parts"])
def _norm(
    update: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    part, column = tl.arange(0, PARTS)[:, None], tl.arange(0, WIDTH)[None, :]
    at, inside = part * width + column, (part < parts) & (column < width)
    row = tl.load(x + token * x_stride + at, inside, 0).to(tl.float32)
    if update is not None:
        row += tl.load(update + token * x_stride + at, inside, 0).to(tl.float32)
        tl.store(x + token * x_stride + at, row, inside)
    if CENTERED:
        row = tl.where(inside, row - tl.sum(row, 1)[:, None] / width, 0)
    row *= tl.rsqrt(tl.sum(row * row, 1) / width + eps)[:, None]
    row *= tl.load(weight + column, column < width)
    if bias is not None:
        row += tl.load(bias + column, column < width)
    tl.store(out + token * out_stride + at, row, inside)
