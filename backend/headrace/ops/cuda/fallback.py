"""Each kernel in plain torch: what it is checked against, and what serves if it fails.

They read tensors on the host, so no graph can hold them.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.cuda.metadata import POSITION, ROW, SINKS, WINDOW, AttentionMetadata
from headrace.ops.cuda.operands import Cache, NormWeights
from headrace.ops.interface import Activation
from headrace.step import BLOCK_TOKENS, table_entry

_SCORES_AT_ONCE = 2**25


def norm(update: Tensor | None, x: Tensor, weights: NormWeights, out: Tensor) -> None:
    """Adds `update` to `x`, and normalizes the last of its three dimensions into `out`."""
    rows = x.float()
    if update is not None:
        rows = rows + update
        x.copy_(rows)
    if weights.centered:
        rows = rows - rows.mean(-1, keepdim=True)
    rows = functional.rms_norm(rows, rows.shape[-1:], weights.weight, weights.eps)
    out.copy_(rows if weights.bias is None else rows + weights.bias)


def activate(x: Tensor, kind: Activation, gated: bool) -> Tensor:
    gate, *up = x.float().chunk(1 + gated, -1)
    rows = functional.silu(gate) if kind == "silu" else functional.gelu(gate, approximate="tanh")
    return (rows * up[0] if gated else rows).to(x.dtype)


def cosines_and_sines(angles: Tensor) -> Tensor:
    """A `rotation`, from [token, 2, pair]: the angles of its position and of its sink shift."""
    return torch.stack([angles.cos(), angles.sin()], 2).flatten(1, 2)


def rotate_and_store(
    metadata: AttentionMetadata, qkv: Tensor, rotation: Tensor | None, cache: Cache
) -> None:
    queries, keys, values = cache.split(qkv)
    if rotation is not None:
        queries.copy_(_turned(queries, rotation[:, :2]))
        keys = _turned(keys, rotation[:, :2])
    real = metadata.tokens[:, ROW] >= 0
    blocks, places = _slots(
        metadata, cache, metadata.tokens[real, ROW], metadata.tokens[real, POSITION]
    )
    cache.keys[blocks, :, places], cache.values[blocks, :, places] = keys[real], values[real]


def attention(
    metadata: AttentionMetadata, qkv: Tensor, rotation: Tensor | None, cache: Cache, scale: float
) -> Tensor:
    all_queries, table = cache.split(qkv)[0], metadata.tokens.cpu()
    out, first = torch.zeros_like(all_queries, memory_format=torch.contiguous_format), 0
    rows, lengths = table[:, ROW].unique_consecutive(return_counts=True)
    for row, length in zip(rows.tolist(), lengths.tolist(), strict=True):
        if row < 0:
            break
        columns = [POSITION, WINDOW + 2 * cache.group, SINKS + 2 * cache.group]
        start, window, sinks = table[first, columns].tolist()
        end = start + length
        window, sinks = window or end, min(sinks, end)
        ranges = ((0, sinks), (max(sinks, start - window + 1), end))
        held = torch.cat([torch.arange(*each, device=qkv.device) for each in ranges])
        blocks, places = _slots(metadata, cache, row, held)
        keys, values = cache.keys[blocks, :, places], cache.values[blocks, :, places]
        span, first = slice(first, first + length), first + length
        queries = all_queries[span]
        if sinks and rotation is not None:
            # One product gives both kinds of score: each key meets only the query that is for it.
            queries = torch.cat([queries, _turned(queries, rotation[span, 2:])], -1)
            is_sink = (held < sinks)[:, None, None]
            keys = torch.cat([keys * ~is_sink, keys * is_sink], -1)
        at_once = max(1, _SCORES_AT_ONCE // (len(held) * queries.shape[1]))
        parts = (
            each.split(at_once) for each in (queries, metadata.tokens[span, POSITION], out[span])
        )
        for some, positions, target in zip(*parts, strict=True):
            age = positions[:, None] - held
            seen = (age >= 0) & ((age < window) | (held < sinks))
            target.copy_(_attended(some, keys, values, seen, scale))
    return out.flatten(1)


def grouped_linear(x: Tensor, weights: Tensor, order: Tensor, bounds: Tensor, top_k: int) -> Tensor:
    """A row for each of the `top_k` choices of each row of `x`.

    `order` sorts those by expert, and `bounds` says where each expert's start in that order.
    """
    out = x.new_zeros(len(order), weights.shape[1])
    for weight, (start, end) in zip(weights, pairwise(bounds.tolist()), strict=True):
        out[order[start:end]] = functional.linear(x[order[start:end] // top_k], weight)
    return out


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p, uniform = draws.split(1, -1)
    width, ranked = logits.shape[1], logits.sort(descending=True).values
    peak = ranked[:, :1]

    def odds(rows: Tensor, floor: Tensor) -> Tensor:
        return torch.where(rows >= floor, ((rows - peak) / temperature.clamp(min=1e-30)).exp(), 0)

    floor = ranked.gather(1, top_k.where(top_k > 0, width).clamp(max=width).long() - 1)
    mass = odds(ranked, floor).cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    kept = odds(logits, ranked.gather(1, last).where(top_p < 1, floor))
    mass = kept.where(kept >= min_p, 0).cumsum(1)
    drawn = (mass <= uniform * mass[:, -1:]).sum(1).clamp(max=width - 1)
    token_ids = drawn.where(temperature[:, 0] > 0, logits.argmax(1))
    return torch.where(peak[:, 0].isfinite(), token_ids, -1)


def _attended(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float) -> Tensor:
    """The query heads of a KV head go in as more queries, so that no key is copied."""
    by_kv_head = queries.unflatten(1, (keys.shape[1], -1)).transpose(0, 1)
    attended = functional.scaled_dot_product_attention(
        by_kv_head.flatten(1, 2)[None],
        keys.transpose(0, 1)[None],
        values.transpose(0, 1)[None],
        seen.repeat_interleave(by_kv_head.shape[2], 0),
        scale=scale,
    )
    return torch.unflatten(attended[0], 1, (len(queries), -1)).transpose(0, 1).flatten(1, 2)


def _turned(heads: Tensor, angles: Tensor) -> Tensor:
    pairs, (cos, sin) = angles.shape[2], angles.split(1, 1)
    low, high, rest = heads.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(heads.dtype)


def _slots(
    metadata: AttentionMetadata, cache: Cache, rows: Tensor | int, positions: Tensor
) -> tuple[Tensor, ...]:
    table, index = metadata.state.block_tables[cache.group], positions // BLOCK_TOKENS
    entries = table_entry(index, table.shape[1])
    return table[rows, entries].long(), positions % BLOCK_TOKENS
