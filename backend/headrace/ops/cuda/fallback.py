"""Each kernel in plain torch: what it is checked against, and what serves if it fails.

They read tensors on the host, so no graph can hold them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.cuda.metadata import POSITION, ROW, SINKS, WINDOW, AttentionMetadata
from headrace.ops.cuda.operands import Cache, NormWeights, States
from headrace.ops.interface import CLAMP, CLAMPED_SLOPE, Activation, DeltaWeights
from headrace.step import BLOCK_TOKENS, table_entry

_SCORES_AT_ONCE = 2**25
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "clamped_silu": lambda x: x * (CLAMPED_SLOPE * x).sigmoid(),
}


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
    if kind == "clamped_silu":
        gate, up = gate.clamp(max=CLAMP), [each.clamp(-CLAMP, CLAMP) + 1 for each in up]
    rows = _ACTIVATIONS[kind](gate)
    return (rows * up[0] if gated else rows).to(x.dtype)


def cosines_and_sines(angles: Tensor) -> Tensor:
    """A `rotation`, from [token, 2, pair]: the angles of its position and of its sink shift."""
    return torch.stack([angles.cos(), angles.sin()], 2).flatten(1, 2)


def rotate_and_store(
    metadata: AttentionMetadata, qkv: Tensor, rotation: Tensor | None, cache: Cache
) -> None:
    queries, keys, values = cache.split(qkv)
    if rotation is not None:
        queries.copy_(turned(queries, rotation[:, :2]))
        keys = turned(keys, rotation[:, :2])
    real = metadata.tokens[:, ROW] >= 0
    blocks, places = _slots(
        metadata, cache, metadata.tokens[real, ROW], metadata.tokens[real, POSITION]
    )
    # Keys go last, since in a latent cache they are the values too.
    cache.values[blocks, :, places], cache.keys[blocks, :, places] = values[real], keys[real]


def attention(
    metadata: AttentionMetadata,
    qkv: Tensor,
    rotation: Tensor | None,
    cache: Cache,
    scale: float,
    sink_logits: Tensor | None = None,
) -> Tensor:
    all_queries, table = cache.split(qkv)[0], metadata.tokens.cpu()
    out = torch.zeros_like(all_queries, memory_format=torch.contiguous_format)
    for row, span in _spans(table):
        columns = [POSITION, WINDOW + 2 * cache.group, SINKS + 2 * cache.group]
        start, window, sinks = table[span.start, columns].tolist()
        end = start + span.stop - span.start
        window, sinks = window or end, min(sinks, end)
        ranges = ((0, sinks), (max(sinks, start - window + 1), end))
        held = torch.cat([torch.arange(*each, device=qkv.device) for each in ranges])
        blocks, places = _slots(metadata, cache, row, held)
        keys, values = cache.keys[blocks, :, places], cache.values[blocks, :, places]
        queries = all_queries[span]
        if sinks and rotation is not None:
            # One product gives both kinds of score: each key meets only the query that is for it.
            queries = torch.cat([queries, turned(queries, rotation[span, 2:])], -1)
            is_sink = (held < sinks)[:, None, None]
            keys = torch.cat([keys * ~is_sink, keys * is_sink], -1)
        at_once = max(1, _SCORES_AT_ONCE // (len(held) * queries.shape[1]))
        parts = (
            each.split(at_once) for each in (queries, metadata.tokens[span, POSITION], out[span])
        )
        for some, positions, target in zip(*parts, strict=True):
            age = positions[:, None] - held
            seen = (age >= 0) & ((age < window) | (held < sinks))
            target.copy_(_attended(some, keys, values, seen, scale, sink_logits))
    return out.flatten(1)


latent_attention = attention


def gated_delta(
    metadata: AttentionMetadata, x: Tensor, gates: Tensor, weights: DeltaWeights, cache: States
) -> Tensor:
    """Token by token, from the start of the block that has the token before a span."""
    spec, table, history = cache.spec, metadata.tokens.cpu(), cache.spec.taps - 1
    keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim

    def by_head(rows: Tensor) -> Tensor:
        *shared, own = rows.split([keys, keys, values], 1)
        heads = (each.unflatten(1, (spec.key_heads, -1)) for each in shared)
        repeated = (each.repeat_interleave(spec.value_heads // spec.key_heads, 1) for each in heads)
        return torch.cat([*repeated, own.unflatten(1, (spec.value_heads, -1))], -1)

    filters = by_head(weights.convolution.view(-1, spec.taps).T)
    lines = torch.cat([by_head(x[:, :-values]), gates.unflatten(1, (2, -1)).mT], -1)
    out = x.new_zeros(len(x), spec.value_heads, spec.value_dim, dtype=torch.float32)
    for row, span in _spans(table):
        start = int(table[span.start, POSITION])
        places = torch.arange(start - 1, start + span.stop - span.start, device=x.device)
        source, *blocks = _slots(metadata, cache, row, places.clamp(min=0))[0].tolist()
        first = max(start - (int(cache.indices[source, 0]) != start // BLOCK_TOKENS), 0)
        first -= first % BLOCK_TOKENS
        state = cache.states[source].clone()
        logged = cache.inputs[source].transpose(0, 1)[: history + start - first]
        if not start:
            state, logged = state.zero_(), torch.zeros_like(logged)
        inputs = torch.cat([logged, lines[span]])
        for at in range(len(inputs) - history):
            (index, slot), new = divmod(first + at, BLOCK_TOKENS), first + at - start
            if new >= 0:
                log = inputs[at - slot : at + spec.taps].transpose(0, 1)
                cache.inputs[blocks[new], :, : slot + spec.taps] = log
            if new >= 0 and slot == 0:
                cache.states[blocks[new]], cache.indices[blocks[new]] = state, index
            result = _delta_step(state, inputs[at : at + spec.taps].float(), filters, weights)
            if new >= 0:
                out[span.start + new] = result
    out = functional.rms_norm(out, [spec.value_dim], weights.norm.weight, weights.norm.eps)
    return (out.flatten(1) * functional.silu(x[:, -values:].float())).to(x.dtype)


def _delta_step(state: Tensor, window: Tensor, filters: Tensor, weights: DeltaWeights) -> Tensor:
    """Moves the state on by the last token of `window`, which is [tap, head, line]."""
    _, key_dim, value_dim = state.shape
    mixed = functional.silu((window[..., :-2] * filters).sum(0))
    query, key, value = mixed[:, None].split([key_dim, key_dim, value_dim], -1)
    query, key = (each * (each.square().sum(-1, True) + 1e-6).rsqrt() for each in (query, key))
    beta, rate = window[-1, :, -2:].unbind(1)
    rate = weights.log_rates.exp() * functional.softplus(rate + weights.rate_biases)
    state *= (-rate).exp()[:, None, None]
    state += key.mT * ((value - key @ state) * beta.sigmoid()[:, None, None])
    return torch.bmm(query, state)[:, 0].div(key_dim**0.5)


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


def _spans(tokens: Tensor) -> Iterator[tuple[int, slice]]:
    """Each one's row of the block tables, and its tokens."""
    rows, lengths = tokens[:, ROW].unique_consecutive(return_counts=True)
    bounds = pairwise([0, *lengths.cumsum(0).tolist()])
    return ((row, slice(*own)) for row, own in zip(rows.tolist(), bounds, strict=True) if row >= 0)


def _attended(
    queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """The query heads of a KV head go in as more queries, so that no key is copied."""
    by_kv_head = queries.unflatten(1, (keys.shape[1], -1)).transpose(0, 1)
    mask = seen.repeat_interleave(by_kv_head.shape[2], 0)
    if sinks is not None:  # one more key of zeros, whose score is the mask's
        keys, values = (functional.pad(each, (0, 0, 0, 0, 0, 1)) for each in (keys, values))
        scores = torch.where(mask, 0, -torch.inf).expand(keys.shape[1], -1, -1)
        logits = sinks.view(keys.shape[1], -1).repeat(1, len(queries))
        mask = torch.cat([scores, logits[..., None]], -1).to(queries.dtype)
    attended = functional.scaled_dot_product_attention(
        by_kv_head.flatten(1, 2)[None],
        keys.transpose(0, 1)[None],
        values.transpose(0, 1)[None],
        mask,
        scale=scale,
    )
    return torch.unflatten(attended[0], 1, (len(queries), -1)).transpose(0, 1).flatten(1, 2)


def turned(heads: Tensor, angles: Tensor) -> Tensor:
    pairs, (cos, sin) = angles.shape[2], angles.split(1, 1)
    low, high, rest = heads.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(heads.dtype)


def _slots(
    metadata: AttentionMetadata, cache: Cache | States, rows: Tensor | int, positions: Tensor
) -> tuple[Tensor, ...]:
    table, index = metadata.state.block_tables[cache.group], positions // BLOCK_TOKENS
    entries = table_entry(index, table.shape[1])
    return table[rows, entries].long(), positions % BLOCK_TOKENS
