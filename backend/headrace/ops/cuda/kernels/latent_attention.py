"""Attention over a latent cache. A program takes some heads of one token, and all of its keys.

A latent's size is no power of two, but its rotated part's and its rest's are.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import metadata as token_columns
from headrace.ops.cuda.kernels.heads import facing_sinks, load_heads
from headrace.ops.cuda.kernels.paging import BLOCK, POSITION, ROW, TABLE_ARGUMENTS, table_entry
from headrace.ops.cuda.metadata import AttentionMetadata
from headrace.ops.cuda.operands import Cache, rotated_pairs
from headrace.ops.cuda.tiling import padded

_WINDOW, _SINKS = tl.constexpr(token_columns.WINDOW), tl.constexpr(token_columns.SINKS)


def latent_attention(
    metadata: AttentionMetadata, qkv: Tensor, rotation: Tensor | None, cache: Cache, scale: float
) -> Tensor:
    tables, dim, rotated = metadata.state.block_tables, cache.head_dim, 2 * rotated_pairs(rotation)
    heads = qkv.shape[1] // dim - 1
    out = qkv.new_zeros(len(qkv), heads * dim)
    # Before sm_80, shared memory is small and holds the operands in float32.
    tile = (16, 64 // qkv.itemsize) if metadata.state.device.capability >= (8, 0) else (4, 16)
    _latent_attention[len(qkv), triton.cdiv(heads, tile[0])](
        *(qkv, rotation, cache.keys, out, scale * math.log2(math.e), heads),
        *(metadata.tokens, metadata.tokens.shape[1], tables, cache.group, *tables.shape[1:]),
        *(rotated, padded(rotated), dim - rotated, padded(dim - rotated)),
        *tile,
        num_warps=8,
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["heads", *TABLE_ARGUMENTS])
def _latent_attention(
    qkv: tl.tensor,
    rotation: tl.tensor,
    latents: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    fields: tl.tensor,
    tables: tl.tensor,
    group: tl.tensor,
    table_rows: tl.tensor,
    table_width: tl.tensor,
    FRONT: tl.constexpr,
    FRONTS: tl.constexpr,
    REST: tl.constexpr,
    RESTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    about = tokens + token * fields
    if tl.load(about + ROW) < 0:
        return
    position, window = tl.load(about + POSITION), tl.load(about + _WINDOW + 2 * group)
    sinks = tl.minimum(tl.load(about + _SINKS + 2 * group), position + 1)
    table = tables + (group * table_rows + tl.load(about + ROW)) * table_width
    oldest = tl.maximum(tl.where(window > 0, position - window + 1, 0), sinks)

    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    own = qkv + ((token * (heads + 1) + tl.minimum(head, heads - 1)) * (FRONT + REST))[:, None]
    fronts, rests = load_heads(own, None, FRONT, FRONTS), load_heads(own + FRONT, None, REST, RESTS)
    turned = facing_sinks(own, rotation, token + 0 * head, FRONT, FRONTS, FRONT // 2)
    peak, total = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    front_mix, rest_mix = (
        tl.zeros([HEADS, FRONTS], tl.float32),
        tl.zeros([HEADS, RESTS], tl.float32),
    )

    # Tile -1 is the sinks.
    for tile in range(-(sinks > 0).to(tl.int32), tl.cdiv(position + 1 - oldest, KEYS).to(tl.int32)):
        key = tl.where(tile < 0, 0, oldest + tile * KEYS) + tl.arange(0, KEYS)
        seen = key < tl.where(tile < 0, sinks, position + 1)
        block = tl.load(table + table_entry(key, table_width), seen, 0).to(tl.int64)
        slots = latents + ((block * BLOCK + key % BLOCK) * (FRONT + REST))[:, None]
        front, rest = (
            load_heads(slots, seen, FRONT, FRONTS),
            load_heads(slots + FRONT, seen, REST, RESTS),
        )
        scores = tl.dot(tl.where(tile < 0, turned, fronts), tl.trans(front), input_precision="ieee")
        scores = tl.dot(rests, tl.trans(rest), scores, input_precision="ieee")
        scores = tl.where(seen[None, :], scores * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, odds = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        peak, total = higher, total * shrink + tl.sum(odds, 1)
        odds, kept = odds.to(rest.dtype), shrink[:, None]
        front_mix = tl.dot(odds, front, front_mix * kept, input_precision="ieee")
        rest_mix = tl.dot(odds, rest, rest_mix * kept, input_precision="ieee")

    target, is_head = (
        out + ((token * heads + head) * (FRONT + REST))[:, None],
        (head < heads)[:, None],
    )
    front_dim, rest_dim = tl.arange(0, FRONTS)[None, :], tl.arange(0, RESTS)[None, :]
    tl.store(target + front_dim, front_mix / total[:, None], is_head & (front_dim < FRONT))
    tl.store(target + FRONT + rest_dim, rest_mix / total[:, None], is_head & (rest_dim < REST))
