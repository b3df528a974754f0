"""Small random cases on which a kernel must agree with its twin, in the shape that a model uses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.ops.cuda import plain
from headrace.ops.cuda.card import StandIn
from headrace.ops.cuda.feed import Feed, Mirror
from headrace.ops.cuda.operands import Cache, Norm
from headrace.ops.interface import Activation, Batch, Draw, Span
from headrace.step import BLOCK_TOKENS, Retention

Kernel = Callable[..., Any]
# Streams and prompts; whole and split; with no window, with one, and with sinks as well.
_SPANS = (
    Span(0, 270, 1),
    Span(1, 0, 2),
    Span(2, 131, 30),
    Span(3, 400, 1, (Retention(50),)),
    Span(4, 330, 26, (Retention(150, 4),)),
)
_TABLE_WIDTH = 18


class Trials:
    """Each method runs the kernel that it is given, and returns all that the kernel wrote."""

    def __init__(self, card: StandIn, dtype: torch.dtype) -> None:
        self._card, self._dtype = card, dtype

    def norm(
        self, kernel: Kernel, parts: int, width: int, adds: bool, shifts: bool, centered: bool
    ) -> Sequence[Tensor]:
        x, update, out, (weight, bias, _) = self._random(4, 3, parts, width)
        weights = Norm(weight[0].float(), bias[0].float() if shifts else None, 1e-3, centered)
        kernel(update if adds else None, x, weights, out)
        return x, out

    def activate(
        self, kernel: Kernel, width: int, kind: Activation, gated: bool
    ) -> Sequence[Tensor]:
        return [kernel(self._random(3, width), kind, gated)]

    def rotate_and_store(self, kernel: Kernel, *shape: int) -> Sequence[Tensor]:
        feed, qkv, rotation, cache = self._attention_inputs(*shape)
        kernel(feed, qkv, rotation, cache)
        return cache.split(qkv)[0], cache.keys, cache.values

    def attention(self, kernel: Kernel, *shape: int) -> Sequence[Tensor]:
        feed, qkv, rotation, cache = self._attention_inputs(*shape)
        # Sharp, so that a wrong key shows.
        return [kernel(feed, qkv, rotation, cache, 3 * cache.head_dim**-0.5)]

    def sample(self, kernel: Kernel, width: int) -> Sequence[Tensor]:
        draws = [Draw(), Draw(0.7, 9, 1, 0, 0.6), Draw(0.1, 0, 0.9, 0.1, 0.3), Draw(1, 0, 1, 0, 0)]
        logits = 3 * self._random(len(draws) + 1, width).float()
        logits[-1, -1] = torch.nan
        return [kernel(logits, self._card.upload(np.array([*draws, Draw()], np.float64)))]

    def _attention_inputs(
        self, width: int, kv_heads: int, head_dim: int, rotates: int
    ) -> tuple[Feed, Tensor, Tensor | None, Cache]:
        blocks, tokens = len(_SPANS) * _TABLE_WIDTH, sum(span.length for span in _SPANS)
        tables = np.random.default_rng(0).permutation(blocks).astype(np.int32)
        batch = Batch([0] * tokens, list(_SPANS), tables.reshape(1, -1, _TABLE_WIDTH), [])
        cache = Cache(0, *self._random(2, blocks, kv_heads, BLOCK_TOKENS, head_dim))
        angles = self._random(tokens, 2, head_dim // 2).float()
        rotation = plain.cosines_and_sines(angles) if rotates else None
        feed = Feed(Mirror(self._card, batch), batch)
        return feed, self._random(tokens, width), rotation, cache

    def _random(self, *shape: int) -> Tensor:
        device = self._card.device
        generator = torch.Generator(device).manual_seed(len(shape) + shape[0])
        return torch.randn(shape, generator=generator, device=device).to(self._dtype)
