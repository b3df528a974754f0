"""Joins the splits of a tile's attention, each by its share of the softmax."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import tiling
from headrace.ops.cuda.metadata import WorkList

_FIRST_TOKEN, _TOKENS = tl.constexpr(tiling.FIRST_TOKEN), tl.constexpr(tiling.TOKENS)
_SPLITS, _TO_MERGE = tl.constexpr(tiling.SPLITS), tl.constexpr(tiling.TO_MERGE)
_PIECE_FIELDS, _MOST_SPLITS = tl.constexpr(tiling.PIECE_FIELDS), tl.constexpr(tiling.MOST_SPLITS)


def merge(work: WorkList, shares: Tensor, weights: Tensor, out: Tensor) -> None:
    """`weights` are logarithms to base 2. `out` is [token, KV head, sharer, dimension]."""
    _, kv_heads, sharers, head_dim = out.shape
    _merge[work.merges, kv_heads, sharers](
        shares, weights, out, work.pieces, kv_heads, sharers, head_dim, *shares.shape[2:]
    )


@triton.jit(do_not_specialize=["kv_heads", "sharers", "rows"])
def _merge(
    shares: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    kv_heads: tl.tensor,
    sharers: tl.tensor,
    head_dim: tl.tensor,
    rows: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    first = tl.load(pieces + tl.program_id(0) * _PIECE_FIELDS + _TO_MERGE)
    if first < 0:
        return
    piece, kv_head, sharer = pieces + first * _PIECE_FIELDS, tl.program_id(1), tl.program_id(2)
    split, dim = tl.arange(0, _MOST_SPLITS), tl.arange(0, DIMS)
    exists, first_token = split < tl.load(piece + _SPLITS), tl.load(piece + _FIRST_TOKEN)
    for ahead in range(tl.load(piece + _TOKENS).to(tl.int32)):
        share = ((first + split) * kv_heads + kv_head) * rows + ahead * sharers + sharer
        logs = tl.load(weights + share, exists, -float("inf"))
        odds = tl.exp2(logs - tl.max(logs))
        mixes = tl.load(shares + share[:, None] * DIMS + dim[None, :], exists[:, None], 0)
        head = ((first_token + ahead) * kv_heads + kv_head) * sharers + sharer
        mix = tl.sum(mixes * odds[:, None], 0) / tl.sum(odds)
        tl.store(out + head * head_dim + dim, mix, dim < head_dim)
