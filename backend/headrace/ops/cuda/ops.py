"""The model's ops on one feed. Each only queues work, so a graph can record them all."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.cuda import plain
from headrace.ops.cuda.card import StandIn
from headrace.ops.cuda.feed import LOG_STRETCH, POSITION, SINK_SHIFT, Feed
from headrace.ops.cuda.kernel_set import KernelSet
from headrace.ops.cuda.operands import Cache, Matrix, Norm
from headrace.ops.interface import Activation, Ops


class CudaOps(Ops):
    def __init__(self, feed: Feed, kernels: KernelSet) -> None:
        self._feed, self._kernel = feed, kernels.get

    def embed(
        self,
        tokens: Matrix,
        positions: Matrix | None,
        scale: float = 1.0,
        first_id: int | None = None,
    ) -> Tensor:
        if first_id is None:
            rows = functional.embedding(self._feed.token_ids(), tokens.weight)
        else:
            ids = self._feed.token_ids() - first_id
            own = ids.clamp(0, len(tokens.weight) - 1)
            rows = functional.embedding(own, tokens.weight).where((own == ids)[:, None], 0)
        if scale != 1:
            rows *= scale
        if positions is not None:
            rows += functional.embedding(self._feed.tokens[:, POSITION], positions.weight)
        return rows

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.weight, matrix.bias)

    def add_norm(self, update: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(residual)
        self._norm(None if update is None else update[:, None], residual[:, None], norm, out)
        return out

    def norm_heads(self, qkv: Tensor, queries: Norm, keys: Norm, cache: Cache) -> None:
        for heads, norm in zip(cache.split(qkv), (queries, keys), strict=False):
            self._norm(None, heads, norm, heads)

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        out: Tensor = self._kernel("activate", x.shape[1], kind, gated)(x, kind, gated)
        return out

    def rotation(self, frequencies: Sequence[float], stretches: bool = False) -> Tensor:
        tokens = self._feed.tokens
        speeds, powers = _on_card(self._feed.mirror.card, tuple(frequencies))
        if stretches:
            speeds = speeds * (-powers * tokens.view(torch.float64)[:, LOG_STRETCH, None]).exp()
        places = torch.stack([tokens[:, POSITION], tokens[:, SINK_SHIFT]], 1)
        angles = places[:, :, None] * speeds[..., None, :] % math.tau
        return plain.cosines_and_sines(angles.float())

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor | None, cache: Cache) -> None:
        shape = qkv.shape[1], cache.heads, cache.head_dim, rotation is not None
        self._kernel("rotate_and_store", *shape)(self._feed, qkv, rotation, cache)

    def attention(self, qkv: Tensor, rotation: Tensor | None, cache: Cache, scale: float) -> Tensor:
        shape = qkv.shape[1], cache.heads, cache.head_dim, rotation is not None
        out: Tensor = self._kernel("attention", *shape)(self._feed, qkv, rotation, cache, scale)
        return out

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._feed.outputs)

    def exchange(self, x: Tensor, change: Callable[[Tensor], None]) -> None:
        change(x)

    def _norm(self, update: Tensor | None, x: Tensor, norm: Norm, out: Tensor) -> None:
        shape = *x.shape[1:], update is not None, norm.bias is not None, norm.centered
        self._kernel("norm", *shape)(update, x, norm, out.view(x.shape))


@cache
def _on_card(card: StandIn, frequencies: tuple[float, ...]) -> Tensor:
    """Kept for good, since graphs hold its address."""
    return card.upload(np.array([frequencies, np.linspace(0, 1, len(frequencies))]))
