"""Rotates queries in place, and writes rotated keys and values to their slots."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.kernels.paging import BLOCK, POSITION, ROW, TABLE_ARGUMENTS, table_entry
from headrace.ops.cuda.metadata import AttentionMetadata
from headrace.ops.cuda.operands import Cache, rotated_pairs

_HEADS = 16


def rotate_and_store(
    metadata: AttentionMetadata, qkv: Tensor, rotation: Tensor | None, cache: Cache
) -> None:
    heads, tables = qkv.shape[1] // cache.head_dim, metadata.state.block_tables
    sections = 2 - cache.is_latent
    half = rotated_pairs(rotation) or triton.cdiv(cache.head_dim, 2)
    _rotate_and_store[len(qkv), triton.cdiv(heads, _HEADS)](
        *(qkv, rotation, cache.keys, cache.values, heads - sections * cache.heads, cache.heads),
        *(metadata.tokens, metadata.tokens.shape[1], tables, cache.group, *tables.shape[1:]),
        *(cache.head_dim, half, _HEADS, triton.next_power_of_2(half), sections),
    )


@triton.jit(do_not_specialize=["query_heads", "kv_heads", *TABLE_ARGUMENTS])
def _rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_heads: tl.tensor,
    kv_heads: tl.tensor,
    tokens: tl.tensor,
    fields: tl.tensor,
    tables: tl.tensor,
    group: tl.tensor,
    table_rows: tl.tensor,
    table_width: tl.tensor,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    SECTIONS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(tokens + token * fields + ROW)
    if row < 0:
        return
    position = tl.load(tokens + token * fields + POSITION)
    table = tables + (group * table_rows + row) * table_width
    block = tl.load(table + table_entry(position, table_width)).to(tl.int64)

    heads, pair = query_heads + SECTIONS * kv_heads, tl.arange(0, PAIRS)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    is_query, is_value = head < query_heads, head >= query_heads + kv_heads
    has_low = (head < heads) & (pair < HALF)
    has_high = has_low & (pair < HEAD_DIM - HALF)
    source = qkv + (token * heads + head) * HEAD_DIM + pair
    low, high = tl.load(source, has_low, 0), tl.load(source + HALF, has_high, 0)
    if rotation is not None:
        angle = rotation + token * 4 * HALF + pair
        cos, sin = tl.load(angle, pair < HALF, 0), tl.load(angle + HALF, pair < HALF, 0)
        turned_low, turned_high = low * cos - high * sin, high * cos + low * sin
        low = tl.where(is_value, low, turned_low.to(low.dtype))
        high = tl.where(is_value, high, turned_high.to(high.dtype))
        tl.store(source, low, has_low & is_query)
        tl.store(source + HALF, high, has_high & is_query)

    kv_head = head - query_heads - tl.where(is_value, kv_heads, 0)
    slot = ((block * kv_heads + kv_head) * BLOCK + position % BLOCK) * HEAD_DIM + pair
    is_key = ~is_query & ~is_value
    tl.store(keys + slot, low, has_low & is_key)
    tl.store(keys + slot + HALF, high, has_high & is_key)
    tl.store(values + slot, low, has_low & is_value)
    tl.store(values + slot + HALF, high, has_high & is_value)
    # What a partial rotation leaves as it is.
    for start in tl.static_range(2 * HALF, HEAD_DIM, PAIRS):
        inside = (head < heads) & (start + pair < HEAD_DIM)
        rest = tl.load(source + start, inside, 0)
        tl.store(keys + slot + start, rest, inside & is_key)
        tl.store(values + slot + start, rest, inside & is_value)
