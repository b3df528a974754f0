"""Tiles of a weight in any form, and their product with rows of inputs."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.coded import Coded
from headrace.ops.grouped import FLOAT4, FLOAT8, INTEGERS

_INT4, _INT8, _FLOAT4, _FLOAT8 = (
    tl.constexpr(each.name) for each in (INTEGERS[4], INTEGERS[8], FLOAT4, FLOAT8)
)


def operands(weight: Tensor | Coded) -> tuple[Any, ...]:
    """`weights, scales, zeros, CODES, BLOCK, WIDTH`"""
    if isinstance(weight, Tensor):
        return weight, None, None, "", 0, weight.shape[-1]
    form = weight.form
    return weight.codes, weight.scales, weight.zeros, form.codes.name, form.block, form.depth


@triton.jit
def product(
    rows: tl.tensor,
    outputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`rows` points at rows of inputs, and `outputs` numbers rows of the weight. All must exist."""
    total = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        left = _load(rows, start, INPUTS, DEPTH)
        right = weight_tile(outputs, start, weights, scales, zeros, CODES, BLOCK, WIDTH, DEPTH)
        total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="ieee")
    return total


@triton.jit
def weight_tile(
    outputs: tl.tensor,
    start: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[output, DEPTH]. `outputs` has 64 bits."""
    if scales is None:
        tile = _load(weights + outputs * WIDTH, start, WIDTH, DEPTH)
    else:
        if CODES == _INT4 or CODES == _FLOAT4:  # noqa: SIM109 (the kernel language has no `in`)
            pairs = _load(weights + outputs * (WIDTH // 2), start // 2, WIDTH // 2, DEPTH // 2)
            codes = tl.interleave(pairs & 15, pairs >> 4)
        else:
            codes = _load(weights + outputs * WIDTH, start, WIDTH, DEPTH)
        RUN: tl.constexpr = min(BLOCK, DEPTH)
        BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        runs = tl.reshape(codes, (outputs.shape[0], DEPTH // RUN, RUN))
        if zeros is None:
            levels = _levels(runs, CODES)
        else:
            zero = _load(zeros + outputs * BLOCKS, start // BLOCK, BLOCKS, DEPTH // RUN)
            levels = runs.to(tl.float32) - zero.to(tl.float32)[:, :, None]
        scale = _load(scales + outputs * BLOCKS, start // BLOCK, BLOCKS, DEPTH // RUN)
        tile = tl.reshape(levels * scale.to(tl.float32)[:, :, None], codes.shape)
    return tile


@triton.jit
def _levels(codes: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """A small float's bits are put into a float16's, which any card can widen."""
    if CODES == _FLOAT8:
        wide = codes.to(tl.uint16)
        bits = ((wide & 128) << 8 | (wide & 127) << 7).to(tl.uint16)
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2**8
    elif CODES == _FLOAT4:
        wide = codes.to(tl.uint16)
        bits = ((wide & 8) << 12 | (wide & 7) << 9).to(tl.uint16)
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2**15
    else:
        levels = codes.to(tl.float32) - (128 if CODES == _INT8 else 8)
    return levels


@triton.jit
def _load(rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`start` is a multiple of `COUNT`. Past a row's end there are zeros."""
    column = start + tl.arange(0, COUNT)[None, :]
    if WIDTH % COUNT == 0:
        tile = tl.load(rows[:, None] + column)
    else:
        tile = tl.load(rows[:, None] + column, column < WIDTH, 0)
    return tile
