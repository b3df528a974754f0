from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.interface import Activation, Backend, Batch, Draw, Ops
from headrace.step import BLOCK_TOKENS


class _Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class _Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


class ReferenceOps(Ops):
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._positions = torch.cat(
            [torch.arange(s.start, s.start + s.length) for s in batch.spans]
        )
        # For each span, the cache slots of its whole sequence so far.
        self._slots = []
        for row, start, length in batch.spans:
            positions = torch.arange(start + length)
            blocks = torch.from_numpy(batch.block_table[row]).long()[positions // BLOCK_TOKENS]
            self._slots.append(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)

    def embed(self, tokens: _Matrix, positions: _Matrix | None) -> Tensor:
        rows = tokens.weight[self._batch.token_ids]
        return rows if positions is None else rows + positions.weight[self._positions]

    def linear(self, x: Tensor, matrix: _Matrix) -> Tensor:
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

    def rotation(self, frequencies: Sequence[float]) -> Tensor:
        angles = torch.outer(
            self._positions.double(), torch.tensor(frequencies, dtype=torch.double)
        )
        return torch.cat([angles.cos(), angles.sin()], -1).float()

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor | None, cache: Tensor) -> None:
        queries, keys, values = _split_heads(qkv, cache)
        if rotation is not None:
            cos, sin = rotation[:, None].chunk(2, -1)
            for heads in (queries, keys):
                low, high = heads.chunk(2, -1)
                heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
        spans = zip(self._batch.spans, self._slots, strict=True)
        slots = torch.cat([slots[span.start :] for span, slots in spans])
        cache[0, slots], cache[1, slots] = keys, values

    def attention(self, qkv: Tensor, cache: Tensor, scale: float) -> Tensor:
        spans = self._batch.spans
        all_queries = _split_heads(qkv, cache)[0].split([span.length for span in spans])
        results = []
        for span, slots, queries in zip(spans, self._slots, all_queries, strict=True):
            keys, values = cache[:, slots].repeat_interleave(queries.shape[1] // cache.shape[2], 2)
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
            future = torch.ones(span.length, len(slots), dtype=torch.bool).triu(span.start + 1)
            weights = scores.masked_fill(future, -torch.inf).softmax(-1)
            results.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return torch.cat(results)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x[self._batch.outputs]


class ReferenceBackend(Backend):
    description = "torch reference"

    def pack_matrix(self, weight: Tensor, bias: Tensor | None = None) -> _Matrix:
        return _Matrix(weight.float(), None if bias is None else bias.float())

    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> _Norm:
        return _Norm(weight.float(), None if bias is None else bias.float(), eps, centered)

    def kv_block_bytes(self, heads: int, head_dim: int) -> int:
        return self.kv_cache(1, heads, head_dim).nbytes

    def kv_cache(self, blocks: int, heads: int, head_dim: int) -> Tensor:
        return torch.empty(2, blocks * BLOCK_TOKENS, heads, head_dim)

    def compile(
        self, forward: Callable[[Ops], Tensor], max_tokens: int, max_outputs: int
    ) -> Callable[[Batch], Tensor]:
        return lambda batch: forward(ReferenceOps(batch))

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample(row.double(), draw) for row, draw in zip(logits, draws, strict=True)]

    def log_softmax(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        return logits[list(rows)].log_softmax(-1)


def _split_heads(qkv: Tensor, cache: Tensor) -> tuple[Tensor, ...]:
    kv_heads, head_dim = cache.shape[2:]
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
