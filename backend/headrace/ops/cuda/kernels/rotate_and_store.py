"""Rotates queries in place, and writes rotated keys and values to their slots."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.kernels.heads import load_heads, mixed, turned
from headrace.ops.cuda.kernels.paging import BLOCK, POSITION, ROW, TABLE_ARGUMENTS, table_entry
from headrace.ops.cuda.metadata import AttentionMetadata
from headrace.ops.cuda.operands import Cache, rotated_pairs
from headrace.ops.cuda.tiling import padded

_HEADS = 16


def rotate_and_store(
    metadata: AttentionMetadata, qkv: Tensor, rotation: Tensor | None, cache: Cache
) -> None:
    heads, tables = qkv.shape[1] // cache.head_dim, metadata.state.block_tables
    sections = 2 - cache.is_latent
    half = rotated_pairs(rotation) or triton.cdiv(cache.head_dim, 2)
    query_heads, is_int8 = heads - sections * cache.heads, cache.key_scales is not None
    paging = metadata.tokens, metadata.tokens.shape[1], tables, cache.group, *tables.shape[1:]
    _rotate_and_store[len(qkv), triton.cdiv(query_heads if is_int8 else heads, _HEADS)](
        *(qkv, rotation, cache.keys, cache.values, query_heads, cache.heads, *paging),
        *(cache.head_dim, half, _HEADS, triton.next_power_of_2(half), sections),
    )
    if is_int8:
        _store_bytes[len(qkv), triton.cdiv(cache.heads, _HEADS)](
            *(qkv, rotation, *cache[1:], query_heads, cache.heads, *paging),
            *(cache.head_dim, padded(cache.head_dim), half, _HEADS, cache.mixed_dims),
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

    if keys.dtype.element_ty != tl.int8:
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


@triton.jit(do_not_specialize=["query_heads", "kv_heads", *TABLE_ARGUMENTS])
def _store_bytes(
    qkv: tl.tensor,
    rotation: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    query_heads: tl.tensor,
    kv_heads: tl.tensor,
    tokens: tl.tensor,
    fields: tl.tensor,
    tables: tl.tensor,
    group: tl.tensor,
    table_rows: tl.tensor,
    table_width: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    MIXED: tl.constexpr,
) -> None:
    """A scale needs the whole head, which the other kernel never has in one tile."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(tokens + token * fields + ROW)
    if row < 0:
        return
    position = tl.load(tokens + token * fields + POSITION)
    table = tables + (group * table_rows + row) * table_width
    block = tl.load(table + table_entry(position, table_width)).to(tl.int64)

    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    first = token * (query_heads + 2 * kv_heads) + query_heads
    own = qkv + (first + tl.minimum(head, kv_heads - 1)) * HEAD_DIM
    if rotation is None:
        tile = load_heads(own, None, HEAD_DIM, DIMS)
    else:
        tile = turned(own, rotation + token * 4 * HALF, HEAD_DIM, DIMS, HALF)
    slot, is_head = (block * kv_heads + head) * BLOCK + position % BLOCK, head < kv_heads
    _round_into(keys, key_scales, slot, is_head, mixed(tile, MIXED), HEAD_DIM)
    tile = load_heads(own + kv_heads * HEAD_DIM, None, HEAD_DIM, DIMS)
    _round_into(values, value_scales, slot, is_head, tile.to(tl.float32), HEAD_DIM)


@triton.jit
def _round_into(
    heads: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    is_head: tl.tensor,
    tile: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    # A NaN must reach the scale, since no byte can hold it.
    scale = (tl.max(tl.abs(tile), 1) / 127 + tl.sum(tile * 0, 1))[:, None]
    codes, dim = (
        tl.floor(tile / tl.maximum(scale, 1e-30) + 0.5),
        tl.arange(0, tile.shape[1])[None, :],
    )
    tl.store(heads + slot * HEAD_DIM + dim, codes.to(tl.int8), is_head & (dim < HEAD_DIM))
    tl.store(scales + slot, scale, is_head)
