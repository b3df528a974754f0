"""The experts' matrix products, over rows sorted by expert, on a grid that needs no count."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.coded import Coded
from headrace.ops.cuda.kernels.weight_tiles import operands, product

_COLUMNS = 64
_DEPTH_BYTES = 128


def grouped_linear(
    x: Tensor, weights: Tensor | Coded, order: Tensor, bounds: Tensor, top_k: int
) -> Tensor:
    (experts, outputs, _), choices = weights.shape, len(order)
    out, rows = x.new_empty(choices, outputs), 16 if choices <= 16 * experts else 64
    # Each expert that is chosen may end in a tile that is not full.
    tiles = choices // rows + min(experts, choices)
    _grouped_linear[tiles, triton.cdiv(outputs, _COLUMNS)](
        *(x, out, order, bounds, top_k, experts, outputs, *operands(weights), x.shape[1]),
        *(triton.next_power_of_2(experts), rows, _COLUMNS, _DEPTH_BYTES // x.itemsize),
    )
    return out


@triton.jit(do_not_specialize=["top_k"])
def _grouped_linear(
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    each = tl.arange(0, EXPERTS)
    counts = tl.load(bounds + each + 1, each < experts, 0) - tl.load(
        bounds + each, each < experts, 0
    )
    tiles = (counts + ROWS - 1) // ROWS
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int64))
    if expert >= experts:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0))
    place = tl.load(bounds + expert) + tile * ROWS + tl.arange(0, ROWS)
    is_row = place < tl.load(bounds + expert + 1)
    choice = tl.load(order + place, is_row, 0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = expert * outputs + tl.minimum(column, outputs - 1)
    total = product(
        x + choice // top_k * INPUTS,
        own,
        weights,
        scales,
        zeros,
        CODES,
        BLOCK,
        WIDTH,
        INPUTS,
        DEPTH,
    )
    target = out + (choice * outputs)[:, None] + column[None, :]
    tl.store(target, total, is_row[:, None] & (column < outputs)[None, :])
