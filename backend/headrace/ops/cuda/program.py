"""Runs a model's forward pass: a recorded graph for a small batch of streams, else op by op."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

from headrace.ops.cuda.card import StandIn
from headrace.ops.cuda.feed import Feed, FixedFeed, Mirror
from headrace.ops.cuda.kernel_set import KernelSet
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.tiling import SHORT_SPAN
from headrace.ops.interface import Batch, Ops, Spans

_GRAPH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def graph_sizes(most: int) -> list[int]:
    """Above these, the device takes longer over a step than the host takes to launch it."""
    return sorted({min(size, most) for size in _GRAPH_SIZES})


class Program:
    """The first batch shows the shape of the block tables, so graphs are recorded then."""

    def __init__(
        self, card: StandIn, kernels: KernelSet, forward: Callable[[Ops], Tensor], sizes: list[int]
    ) -> None:
        self._card, self._kernels, self._forward, self._sizes = card, kernels, forward, sizes
        self._mirror: Mirror | None = None
        self._graphs: dict[int, tuple[FixedFeed, Callable[[], None]]] = {}
        self._logits = torch.empty(0)
        self.replays = 0

    def __call__(self, batch: Batch) -> Tensor:
        with self._card.current():
            if self._mirror is None:
                self._mirror = Mirror(self._card, batch)
                self._record_graphs(self._mirror)
            self._mirror.update(batch)
            index = bisect.bisect_left(self._sizes, len(batch.token_ids))
            if index == len(self._sizes) or max(Spans.of(batch.spans).lengths) > SHORT_SPAN:
                return self._run(Feed(self._mirror, batch)).float()
            feed, replay = self._graphs[self._sizes[index]]
            feed.load(batch)
            replay()
            self.replays += 1
            return self._logits[: len(batch.outputs)]

    def _run(self, feed: Feed) -> Tensor:
        return self._forward(CudaOps(feed, self._kernels))

    def _record_graphs(self, mirror: Mirror) -> None:
        # Largest first, so that the others fit in its memory.
        for size in reversed(self._sizes):
            feed = FixedFeed(mirror, size)
            # On padding alone. Whatever compiles, is checked or allocates for good does so now.
            logits = self._run(feed)
            if not self._graphs:
                self._logits = torch.empty_like(logits, dtype=torch.float32)
            self._graphs[size] = feed, self._record(feed)

    def _record(self, feed: FixedFeed) -> Callable[[], None]:
        def work() -> None:
            self._logits[: len(feed.tokens)] = self._run(feed)

        # No graph can hold a twin. The padding stays, since other ranks may have their graphs.
        # Sampling comes after the graph.
        return work if set(self._kernels.failures) - {"sample"} else self._card.record(work)
