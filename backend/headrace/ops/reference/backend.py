from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.host import HostBackend
from headrace.ops.interface import Activation, Batch, Draw, Ops, Span
from headrace.ops.quantized import INT4, INT8, Format, Quantized
from headrace.step import BLOCK_TOKENS, table_entry


class _Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    format: Format | None


class _Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


class _Cache(NamedTuple):
    group: int
    # [keys or values, slot, head, dimension]
    slots: Tensor


class ReferenceOps(Ops):
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._span_positions = [torch.arange(s.start, s.start + s.length) for s in batch.spans]
        self._positions = torch.cat(self._span_positions)

    def embed(
        self,
        tokens: _Matrix,
        positions: _Matrix | None,
        scale: float = 1.0,
        first_id: int | None = None,
    ) -> Tensor:
        ids = torch.tensor(self._batch.token_ids) - (first_id or 0)
        own = ids if first_id is None else ids.clamp(0, len(tokens.weight) - 1)
        rows = tokens.weight[own].where((own == ids)[:, None], 0) * scale
        return rows if positions is None else rows + positions.weight[self._positions]

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
        if matrix.format is INT8:
            x = _rounded(x, 32767)
        elif matrix.format is INT4:
            x = torch.cat([_rounded(group, 127) for group in x.split(INT4.group, -1)], -1)
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_norm(self, update: Tensor | None, residual: Tensor, norm: _Norm) -> Tensor:
        if update is not None:
            residual += update
        x = residual - residual.mean(-1, keepdim=True) if norm.centered else residual
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        gate, up = x.chunk(2, -1) if gated else (x, torch.ones(()))
        if kind == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh") * up

    def norm_heads(self, qkv: Tensor, queries: _Norm, keys: _Norm, cache: _Cache) -> None:
        for heads, norm in zip(_split_heads(qkv, cache), (queries, keys), strict=False):
            heads.copy_(self.add_norm(None, heads, norm))

    def rotation(self, frequencies: Sequence[float], stretches: bool = False) -> Tensor:
        """Each token's frequencies."""
        by_token = [
            s.stretch if stretches else 1 for s in self._batch.spans for _ in range(s.length)
        ]
        powers = torch.linspace(0, 1, len(frequencies), dtype=torch.double)
        slowing = torch.tensor(by_token, dtype=torch.double)[:, None] ** powers
        return torch.tensor(frequencies, dtype=torch.double) / slowing

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor | None, cache: _Cache) -> None:
        queries, keys, values = _split_heads(qkv, cache)
        queries.copy_(_rotate(queries, self._positions, rotation))
        spans = zip(self._batch.spans, self._span_positions, strict=True)
        slots = torch.cat([self._slots(cache, span, positions) for span, positions in spans])
        cache.slots[0, slots] = _rotate(keys, self._positions, rotation)
        cache.slots[1, slots] = values

    def attention(
        self, qkv: Tensor, rotation: Tensor | None, cache: _Cache, scale: float
    ) -> Tensor:
        all_queries, kv_heads = _split_heads(qkv, cache)[0], cache.slots.shape[2]
        tokens = [span for span in self._batch.spans for _ in range(span.length)]
        results = []
        for row, (span, query) in enumerate(zip(tokens, all_queries, strict=True)):
            position = int(self._positions[row])
            keep = span.retentions[cache.group]
            first = keep.first_in_window(position)
            sinks = keep.sinks if first else 0
            seen = torch.cat([torch.arange(sinks), torch.arange(first, position + 1)])
            keys, values = cache.slots[:, self._slots(cache, span, seen)].repeat_interleave(
                len(query) // kv_heads, 2
            )
            scores = torch.einsum("hd,khd->hk", query, keys)
            if sinks:
                back = torch.tensor([len(seen) - 1 - position])
                clamped = _rotate(query[None], back, None if rotation is None else rotation[row])[0]
                scores[:, :sinks] = torch.einsum("hd,khd->hk", clamped, keys[:sinks])
            results.append(torch.einsum("hk,khd->hd", (scores * scale).softmax(-1), values))
        return torch.stack(results).flatten(1)

    def _slots(self, cache: _Cache, span: Span, positions: Tensor) -> Tensor:
        table = self._batch.block_tables[cache.group, span.row]
        entries = [table_entry(index, len(table)) for index in (positions // BLOCK_TOKENS).tolist()]
        return torch.from_numpy(table[entries]).long() * BLOCK_TOKENS + positions % BLOCK_TOKENS

    def select_outputs(self, x: Tensor) -> Tensor:
        return x[self._batch.outputs]

    def exchange(self, x: Tensor, change: Callable[[Tensor], None]) -> None:
        change(x)


class ReferenceBackend(HostBackend):
    description = "torch reference"

    def pack_matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> _Matrix:
        shift = None if bias is None else bias.float()
        if isinstance(weight, Quantized):
            return _Matrix(weight.dequantized(), shift, weight.format)
        return _Matrix(weight.float(), shift, None)

    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> _Norm:
        return _Norm(weight.float(), None if bias is None else bias.float(), eps, centered)

    def kv_block_bytes(self, heads: int, head_dim: int) -> int:
        return self.kv_cache(0, 1, heads, head_dim).slots.nbytes

    def kv_cache(self, group: int, blocks: int, heads: int, head_dim: int) -> _Cache:
        return _Cache(group, torch.empty(2, blocks * BLOCK_TOKENS, heads, head_dim))

    def compile(
        self, forward: Callable[[Ops], Tensor], max_tokens: int, max_outputs: int
    ) -> Callable[[Batch], Tensor]:
        return lambda batch: forward(ReferenceOps(batch))

    def attend(self, batch: Batch, qkv: Tensor, cache: _Cache, scale: float) -> Tensor:
        ops = ReferenceOps(batch)
        ops.rotate_and_store(qkv, None, cache)
        return ops.attention(qkv, None, cache, scale)

    def sample(self, logits: Tensor, draws: npt.ArrayLike) -> Tensor:
        token_ids = list(map(_sample, logits.double(), Draw.each_in(draws)))
        return torch.tensor(token_ids, dtype=torch.int64)

    def log_softmax(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        return logits[list(rows)].log_softmax(-1)


def _rounded(x: Tensor, levels: int) -> Tensor:
    step = (x.abs().amax(-1, keepdim=True) / levels).clamp(min=1e-30)
    return (x * (1 / step)).round() * step


def _rotate(heads: Tensor, positions: Tensor, frequencies: Tensor | None) -> Tensor:
    if frequencies is None:
        return heads
    angles = (positions[:, None] * frequencies)[:, None]
    cos, sin = angles.cos().float(), angles.sin().float()
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _split_heads(qkv: Tensor, cache: _Cache) -> tuple[Tensor, ...]:
    kv_heads, head_dim = cache.slots.shape[2:]
    heads = qkv.view(len(qkv), -1, head_dim)
    return tuple(heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1))


def _sample(logits: Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return -1
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / draw.temperature).exp()
    ranked, order = logits.sort(descending=True)
    if 0 < draw.top_k < len(logits):
        weights[logits < ranked[draw.top_k - 1]] = 0
    if draw.top_p < 1:
        mass = weights[order].cumsum(0)
        weights[logits < ranked[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))
