"""Gated DeltaNet. A program takes one value head of one span, a block of tokens at a time.

A block keeps the state from before its first token, and its tokens' raw inputs. So the program
begins with the block of the token before the span, and works out that block's deltas again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import tiling
from headrace.ops.cuda.kernels.paging import BLOCK, POSITION, ROW, TABLE_ARGUMENTS, table_entry
from headrace.ops.cuda.metadata import AttentionMetadata
from headrace.ops.cuda.operands import States
from headrace.ops.interface import DeltaWeights

_FIRST_TOKEN, _TOKENS = tl.constexpr(tiling.FIRST_TOKEN), tl.constexpr(tiling.TOKENS)
_PIECE_FIELDS = tl.constexpr(tiling.PIECE_FIELDS)


def gated_delta(
    metadata: AttentionMetadata, x: Tensor, gates: Tensor, weights: DeltaWeights, cache: States
) -> Tensor:
    spec, tables, norm = cache.spec, metadata.state.block_tables, weights.norm
    out = x.new_zeros(len(x), spec.value_heads * spec.value_dim)
    dims = tiling.padded(spec.key_dim), tiling.padded(spec.value_dim)
    for work in filter(None, map(metadata.work, tiling.WHOLE_SPANS)):
        _gated_delta[len(work.pieces), spec.value_heads](
            *(x, gates, out, *weights[:3], norm.weight, norm.eps, work.pieces),
            *(cache.states, cache.inputs, cache.indices),
            *(metadata.tokens, metadata.tokens.shape[1], tables, cache.group, *tables.shape[1:]),
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, *dims, spec.taps),
            "ieee" if x.dtype == torch.float32 else "tf32",
            BY_ROW=metadata.state.device.capability < (8, 0),
            num_warps=8,
            num_stages=1,
        )
    return out


@triton.jit(do_not_specialize=["key_heads", "heads", *TABLE_ARGUMENTS])
def _gated_delta(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    filters: tl.tensor,
    log_rates: tl.tensor,
    rate_biases: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    pieces: tl.tensor,
    states: tl.tensor,
    inputs: tl.tensor,
    indices: tl.tensor,
    tokens: tl.tensor,
    fields: tl.tensor,
    tables: tl.tensor,
    group: tl.tensor,
    table_rows: tl.tensor,
    table_width: tl.tensor,
    key_heads: tl.tensor,
    heads: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> None:
    piece, head = pieces + tl.program_id(0) * _PIECE_FIELDS, tl.program_id(1)
    count, first_token = tl.load(piece + _TOKENS), tl.load(piece + _FIRST_TOKEN)
    if count == 0:
        return
    start = tl.load(tokens + first_token * fields + POSITION)
    row = tl.load(tokens + first_token * fields + ROW)
    table, end = tables + (group * table_rows + row) * table_width, start + count

    # A line of the log is a token's query, key and value, and then its two gates.
    LINE: tl.constexpr = 2 * KEY_DIM + VALUE_DIM + 2
    LOG: tl.constexpr = (TAPS - 1 + BLOCK) * LINE
    source = tl.load(table + table_entry(tl.maximum(start - 1, 0), table_width)).to(tl.int64)
    source = source * heads + head
    # A snapshot of this very position has nothing to work out again.
    is_snapshot = tl.load(indices + source) == start // BLOCK
    first_index = tl.where(is_snapshot, start, tl.maximum(start - 1, 0)) // BLOCK
    logged = inputs + source * LOG + (TAPS - 1 - first_index * BLOCK) * LINE

    slot, key_dim, value_dim = tl.arange(0, BLOCK), tl.arange(0, KEYS), tl.arange(0, VALUES)
    cell = key_dim[:, None] * VALUE_DIM + value_dim[None, :]
    is_value = (value_dim < VALUE_DIM)[None, :]
    is_cell = (key_dim < KEY_DIM)[:, None] & is_value
    state = tl.load(states + source * KEY_DIM * VALUE_DIM + cell, is_cell & (start > 0), 0)

    width = 2 * (key_heads * KEY_DIM + heads * VALUE_DIM)
    x += (first_token - start) * width
    gates += (first_token - start) * 2 * heads + head
    q = head // (heads // key_heads) * KEY_DIM
    k, v = q + key_heads * KEY_DIM, 2 * key_heads * KEY_DIM + head * VALUE_DIM
    rate_scale, rate_bias = tl.exp(tl.load(log_rates + head)), tl.load(rate_biases + head)

    for step in range(((end - 1) // BLOCK + 1 - first_index).to(tl.int32)):
        index = first_index + step
        at = index * BLOCK + slot
        span = (width, at, start, end)
        queries = _convolved(x + q, logged, filters + q * TAPS, *span, LINE, KEY_DIM, KEYS, TAPS)
        keys = _convolved(
            x + k, logged + KEY_DIM, filters + k * TAPS, *span, LINE, KEY_DIM, KEYS, TAPS
        )
        values = _convolved(
            x + v, logged + 2 * KEY_DIM, filters + v * TAPS, *span, LINE, VALUE_DIM, VALUES, TAPS
        )
        queries *= tl.rsqrt((tl.sum(queries * queries, 1) + 1e-6) * KEY_DIM)[:, None]
        keys *= tl.rsqrt(tl.sum(keys * keys, 1) + 1e-6)[:, None]
        gate_span = (2 * heads, at, start, end)
        betas = _rows(gates, logged + LINE - 2, *gate_span, LINE, 1, 1).to(tl.float32)
        rates = _rows(gates + heads, logged + LINE - 1, *gate_span, LINE, 1, 1).to(tl.float32)
        rates = tl.sum(rates, 1) + rate_bias
        rates = tl.maximum(rates, 0) + _log1p(tl.exp(-tl.abs(rates)))
        betas = tl.where((at < end)[:, None], tl.sigmoid(betas), 0)

        if index >= start // BLOCK:
            block = tl.load(table + table_entry(index * BLOCK, table_width)).to(tl.int64)
            block = block * heads + head
            log, whole = inputs + block * LOG, (index * BLOCK, start, end)
            _keep(x + q, logged, log, width, *whole, LINE, 0, KEY_DIM, KEYS, TAPS)
            _keep(x + k, logged, log, width, *whole, LINE, KEY_DIM, KEY_DIM, KEYS, TAPS)
            _keep(x + v, logged, log, width, *whole, LINE, 2 * KEY_DIM, VALUE_DIM, VALUES, TAPS)
            _keep(gates, logged, log, 2 * heads, *whole, LINE, LINE - 2, 1, 1, TAPS)
            _keep(gates + heads, logged, log, 2 * heads, *whole, LINE, LINE - 1, 1, 1, TAPS)
            if index * BLOCK >= start:
                tl.store(states + block * KEY_DIM * VALUE_DIM + cell, state, is_cell)
                tl.store(indices + block, index)

        mixed, state = _delta_rule(
            queries, keys, values, betas, rate_scale * rates, state, PRECISION, BY_ROW
        )
        is_new = ((at >= start) & (at < end))[:, None] & is_value
        gate = x + v + heads * VALUE_DIM + at[:, None] * width + value_dim[None, :]
        gate = tl.load(gate, is_new, 0).to(tl.float32)
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1) / VALUE_DIM + eps)[:, None]
        mixed *= tl.load(norm + value_dim[None, :], is_value, 0) * gate * tl.sigmoid(gate)
        own = ((first_token - start + at) * heads + head) * VALUE_DIM
        tl.store(out + own[:, None] + value_dim[None, :], mixed, is_new)


@triton.jit
def _delta_rule(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    betas: tl.tensor,
    rates: tl.tensor,
    state: tl.tensor,
    PRECISION: tl.constexpr,
    BY_ROW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A block's results, and the state after it."""
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    # Summed between each pair of tokens, since a difference of large sums would lose small rates.
    between = tl.cumsum(tl.where(row > column, rates[:, None], 0), 0)
    shares = tl.where(row >= column, tl.exp(-between), 0)
    left = tl.exp(-tl.cumsum(rates, 0))[:, None]
    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION) * shares * betas
    # Each delta depends on those before. This inverts that, in squares that double in size.
    inverse = (row == column).to(tl.float32)
    for level in tl.static_range(4):
        is_corner = ((row ^ column) >> level == 1) & (row > column)
        corner = tl.dot(tl.where(is_corner, overlaps, 0), inverse, input_precision="ieee")
        inverse -= tl.dot(inverse, corner, input_precision="ieee")
    if BY_ROW:  # a product would put the state into shared memory, which on sm_75 cannot hold it
        known, read = _by_row(keys, state), _by_row(queries, state)
    else:
        known = tl.dot(keys, state, input_precision=PRECISION)
        read = tl.dot(queries, state, input_precision=PRECISION)
    errors = (values - left * known) * betas
    deltas = tl.dot(inverse, errors, input_precision=PRECISION)
    weights = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * shares
    mixed = tl.dot(weights, deltas, left * read, input_precision=PRECISION)
    deltas *= tl.sum(tl.where(row == BLOCK - 1, shares, 0), 0)[:, None]
    state *= tl.exp(-tl.sum(rates))
    return mixed, tl.dot(tl.trans(keys), deltas, state, input_precision=PRECISION)


@triton.jit
def _by_row(rows: tl.tensor, state: tl.tensor) -> tl.tensor:
    product = tl.zeros([BLOCK, state.shape[1]], tl.float32)
    for number in range(BLOCK):
        is_it = tl.arange(0, BLOCK)[:, None] == number
        row = tl.sum(tl.where(is_it, rows, 0), 0)
        product = tl.where(is_it, tl.sum(row[:, None] * state, 0)[None, :], product)
    return product


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 1e-2, x * (1 - x * (0.5 - x / 3)), tl.log(1 + x))


@triton.jit
def _rows(
    new: tl.tensor,
    logged: tl.tensor,
    width: tl.tensor,
    at: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    LINE: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """The inputs at some positions: from the batch, from the log, or else zeros."""
    position, dim = at[:, None], tl.arange(0, DIMS)[None, :]
    exists = (position >= 0) & (position < end) & (dim < DIM)
    rows = tl.where(position >= start, new + position * width, logged + position * LINE)
    return tl.load(rows + dim, exists, 0)


@triton.jit
def _convolved(
    new: tl.tensor,
    logged: tl.tensor,
    filters: tl.tensor,
    width: tl.tensor,
    at: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    LINE: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    dim, total = tl.arange(0, DIMS)[None, :], tl.zeros([BLOCK, DIMS], tl.float32)
    for tap in tl.static_range(TAPS):
        rows = _rows(new, logged, width, at + (tap + 1 - TAPS), start, end, LINE, DIM, DIMS)
        total += rows.to(tl.float32) * tl.load(filters + dim * TAPS + tap, dim < DIM, 0)
    return total * tl.sigmoid(total)


@triton.jit
def _keep(
    new: tl.tensor,
    logged: tl.tensor,
    log: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    LINE: tl.constexpr,
    COLUMN: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Writes some columns of the log of the block that begins at `first`."""
    line, dim = tl.arange(0, 2 * BLOCK), tl.arange(0, DIMS)[None, :]
    at, stop = first + line + (1 - TAPS), tl.minimum(end, first + BLOCK)
    rows = _rows(new, logged + COLUMN, width, at, start, stop, LINE, DIM, DIMS)
    tl.debug_barrier()  # the log may be the one that was just read
    tl.store(log + COLUMN + line[:, None] * LINE + dim, rows, (at < stop)[:, None] & (dim < DIM))
