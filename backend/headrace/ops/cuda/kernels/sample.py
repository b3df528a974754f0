"""Chooses a token from each row of logits, with no sort and no word with the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 4096
_LOWEST = tl.constexpr(float(torch.finfo(torch.float32).min))
# More halvings than float32 has room for.
_MOST_PASSES = tl.constexpr(300)


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """`draws` has the fields of a `Draw` for each row, in float64."""
    out = logits.new_empty(len(logits), dtype=torch.int64)
    _sample[(len(logits),)](logits, draws, out, logits.shape[1], _COLUMNS, num_warps=16)
    return out


@triton.jit
def _sample(
    logits: tl.tensor, draws: tl.tensor, out: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    row, draw = logits + tl.program_id(0).to(tl.int64) * width, draws + tl.program_id(0) * 5
    best, best_at = tl.full([COLUMNS], -float("inf"), tl.float32), tl.zeros([COLUMNS], tl.int32)
    for start in tl.range(0, width, COLUMNS, num_stages=3):
        x = _load(row, start, width, COLUMNS)
        x = tl.where(x == x, x, float("inf"))  # NaN fails a row as infinity does
        best_at = tl.where(x > best, start + tl.arange(0, COLUMNS), best_at)
        best = tl.maximum(best, x)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, best_at, width))
    temperature = tl.load(draw).to(tl.float32)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        top_k, top_p = tl.load(draw + 1).to(tl.float32), tl.load(draw + 2)
        floor, sharpness = tl.full([], _LOWEST, tl.float32), 1 / temperature
        if (top_k > 0) & (top_k < width):
            # With no sharpness, every token weighs one.
            floor = _raise_floor(row, width, peak, 0.0, floor, top_k, COLUMNS)
        if top_p < 1:
            mass, floor, _ = _weigh(row, width, peak, sharpness, floor, COLUMNS)
            wanted = (top_p * mass).to(tl.float32)
            floor = _raise_floor(row, width, peak, sharpness, floor, wanted, COLUMNS)
        min_p, uniform = tl.load(draw + 3).to(tl.float32), tl.load(draw + 4)
        token = _land(row, width, peak, sharpness, floor, min_p, uniform, token, COLUMNS)
    tl.store(out + tl.program_id(0), token)


@triton.jit
def _load(row: tl.tensor, start: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, COLUMNS)
    return tl.load(row + column, column < width, -float("inf"))


@triton.jit
def _odds(x: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(x >= floor, tl.exp(tl.maximum(x - peak, -1e30) * sharpness), 0)


@triton.jit
def _weigh(
    row: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass from `floor` up, the lowest logit in it, and the highest that is left out."""
    mass = tl.zeros([COLUMNS], tl.float32)
    lowest_in, highest_out = mass + peak, mass + _LOWEST
    for start in tl.range(0, width, COLUMNS, num_stages=3):
        x = _load(row, start, width, COLUMNS)
        mass += _odds(x, peak, sharpness, floor)
        lowest_in = tl.where(x >= floor, tl.minimum(lowest_in, x), lowest_in)
        highest_out = tl.where(x >= floor, highest_out, tl.maximum(highest_out, x))
    return tl.sum(mass), tl.min(lowest_in), tl.max(highest_out)


@triton.jit
def _raise_floor(
    row: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    wanted: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps `wanted` mass. Both bounds land on logits, so they soon meet."""
    _, low, _ = _weigh(row, width, peak, sharpness, floor, COLUMNS)
    high, passes = peak, 0
    while (low < high) & (passes < _MOST_PASSES):
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        mass, lowest_in, highest_out = _weigh(row, width, peak, sharpness, middle, COLUMNS)
        low = tl.where(mass >= wanted, lowest_in, low)
        high = tl.where(mass >= wanted, high, highest_out)
        passes += 1
    return low


@triton.jit
def _land(
    row: tl.tensor,
    width: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    min_p: tl.tensor,
    uniform: tl.tensor,
    token: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Walks the cumulative odds in token order. If rounding runs off the end, `token` stands."""
    total = tl.zeros([], tl.float64)
    for start in tl.range(0, width, COLUMNS, num_stages=3):
        odds = _odds(_load(row, start, width, COLUMNS), peak, sharpness, floor)
        total += tl.sum(tl.where(odds >= min_p, odds, 0))
    left, start = uniform * total, 0
    while (left >= 0) & (start < width):
        odds = _odds(_load(row, start, width, COLUMNS), peak, sharpness, floor)
        odds, column = tl.where(odds >= min_p, odds, 0), start + tl.arange(0, COLUMNS)
        mass = tl.sum(odds)
        if mass > left:
            last = tl.max(tl.where(odds > 0, column, 0))
            token = tl.min(tl.where((odds > 0) & (tl.cumsum(odds) > left), column, last))
        left -= mass
        start += COLUMNS
    return token
