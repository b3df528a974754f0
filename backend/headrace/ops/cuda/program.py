"""Runs a model's forward pass: a recorded graph for a small batch of decodes, else op by op."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

from headrace.ops.batch import Batch, Spans
from headrace.ops.cuda.device import Gpu
from headrace.ops.cuda.kernel_set import KernelSet
from headrace.ops.cuda.metadata import AttentionMetadata, DeviceState, GraphMetadata
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.tiling import SHORT_SPAN
from headrace.ops.interface import Ops

_GRAPH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def graph_sizes(most: int) -> list[int]:
    """Above these, the device takes longer over a step than the host takes to launch it."""
    return sorted({min(size, most) for size in _GRAPH_SIZES})


class Program:
    """The first batch shows the shape of the block tables, so graphs are recorded then."""

    def __init__(
        self, device: Gpu, kernels: KernelSet, forward: Callable[[Ops], Tensor], sizes: list[int]
    ) -> None:
        self._device, self._kernels, self._forward, self._sizes = device, kernels, forward, sizes
        self._state: DeviceState | None = None
        # By size, and by whether any row has an adapter.
        self._graphs: dict[tuple[int, bool], tuple[GraphMetadata, Callable[[], None]]] = {}
        self._logits = torch.empty(0)
        self._takes_adapters = False
        self.replays = 0

    def __call__(self, batch: Batch) -> Tensor:
        with self._device.current():
            if self._state is None:
                self._state = DeviceState(self._device, batch)
                self._record_graphs(self._state)
            self._state.update(batch)
            index, spans = (
                bisect.bisect_left(self._sizes, len(batch.token_ids)),
                Spans.of(batch.spans),
            )
            is_eager = index == len(self._sizes) or max(spans.lengths) > SHORT_SPAN
            adapts = (is_eager or self._takes_adapters) and any(c.adapter for c in spans.columns)
            if is_eager:
                return self._run(AttentionMetadata(self._state, batch), adapts).float()
            metadata, replay = self._graphs[self._sizes[index], adapts]
            metadata.load(batch)
            replay()
            self.replays += 1
            return self._logits[: len(batch.outputs)]

    def _run(self, metadata: AttentionMetadata, adapts: bool) -> Tensor:
        logits = self._forward(ops := CudaOps(metadata, self._kernels, adapts))
        self._takes_adapters = ops.met_adapters
        return logits

    def _record_graphs(self, state: DeviceState) -> None:
        # Largest first, so that the others fit in its memory.
        for size in reversed(self._sizes):
            metadata = GraphMetadata(state, size)
            # On padding alone. Whatever compiles, is checked or allocates for good does so now.
            logits = self._run(metadata, adapts=True)
            if not self._graphs:
                self._logits = torch.empty_like(logits, dtype=torch.float32)
            for adapts in (True, False) if self._takes_adapters else (False,):
                self._graphs[size, adapts] = metadata, self._record(metadata, adapts)

    def _record(self, metadata: GraphMetadata, adapts: bool) -> Callable[[], None]:
        def work() -> None:
            self._logits[: len(metadata.tokens)] = self._run(metadata, adapts)

        # No graph can hold a fallback. The padding stays, since other ranks may have their graphs.
        # Sampling comes after the graph.
        return work if set(self._kernels.failures) - {"sample"} else self._device.record(work)
