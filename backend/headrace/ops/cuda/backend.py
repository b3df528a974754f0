from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headrace.ops.cuda.card import StandIn
from headrace.ops.cuda.feed import POSITION, Feed, Mirror
from headrace.ops.cuda.kernel_set import KernelSet
from headrace.ops.cuda.operands import Cache, Matrix, Norm
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.program import Program, graph_sizes
from headrace.ops.edits import Edits
from headrace.ops.interface import Backend, Batch, CacheRoom, LentBatch, Ops, Ranking
from headrace.ops.quantized import Quantized, no_quantization
from headrace.step import BLOCK_TOKENS


class CudaBackend(Backend):
    queues_work = True

    def __init__(
        self, card: StandIn, dtype: torch.dtype, utilization: float = 0.9, graphs: bool = True
    ) -> None:
        self.card, self.device, self.dtype = card, card.device, dtype
        self.kernels = KernelSet(card, dtype)
        self.description = f"{str(dtype).removeprefix('torch.')} on {card.name}"
        self._utilization, self._graphs = utilization, graphs

    def pack_matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        if isinstance(weight, Quantized):
            raise no_quantization(weight.format.name)
        shift = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Matrix(weight.to(self.device, self.dtype, copy=True).contiguous(), shift)

    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Norm:
        shift = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return Norm(weight.to(self.device, torch.float32, copy=True), shift, eps, centered)

    def kv_block_bytes(self, heads: int, head_dim: int) -> int:
        return 2 * heads * BLOCK_TOKENS * head_dim * self.dtype.itemsize

    def kv_cache(self, group: int, blocks: int, heads: int, head_dim: int) -> Cache:
        shape = (2, blocks, heads, BLOCK_TOKENS, head_dim)
        return Cache(group, *torch.empty(shape, dtype=self.dtype, device=self.device))

    def compile(
        self, forward: Callable[[Ops], Tensor], max_tokens: int, max_outputs: int
    ) -> Callable[[Batch], Tensor]:
        sizes = graph_sizes(min(max_tokens, max_outputs)) if self._graphs else []
        return Program(self.card, self.kernels, forward, sizes)

    def lend(self) -> Callable[[Batch], LentBatch]:
        mirror = None

        def lent(batch: Batch) -> LentBatch:
            nonlocal mirror
            mirror = mirror or Mirror(self.card, batch)
            mirror.update(batch)
            feed = Feed(mirror, batch)
            ops = CudaOps(feed, self.kernels)

            def attend(qkv: Tensor, cache: Cache, scale: float) -> Tensor:
                with self.card.current():
                    ops.rotate_and_store(qkv, None, cache)
                    return ops.attention(qkv, None, cache, scale)

            return LentBatch(feed.token_ids(), feed.tokens[:, POSITION], feed.outputs, attend)

        return lent

    def cache_room(self, rehearse: Callable[[], object] | None = None) -> CacheRoom:
        return self.card.cache_room(self._utilization, rehearse)

    def failure(self) -> str | None:
        return self.card.failure()

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return self.card.upload(array)

    def download(self, tensor: Tensor) -> Callable[[], npt.NDArray[Any]]:
        return self.card.download(tensor)

    def edit(self, logits: Tensor, edits: Edits) -> None:
        edits.apply_entries(logits, self.upload, torch.where)
        if edits.masks:
            vocab_size, rows = logits.shape[1], self.upload(np.array(list(edits.masks)))
            shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
            bits = self.upload(edits.packed_masks(vocab_size))[:, :, None] >> shifts & 1
            banned = bits.flatten(1)[:, :vocab_size] == 0
            logits[rows] = logits[rows].masked_fill_(banned, -torch.inf)

    def sample(self, logits: Tensor, draws: npt.ArrayLike) -> Tensor:
        if logits.data_ptr() % 16:  # or the kernel would be compiled again, while streams wait
            logits = logits.clone()
        with self.card.current():
            kernel = self.kernels.get("sample", logits.shape[1])
            token_ids: Tensor = kernel(
                logits.contiguous(), self.upload(np.asarray(draws, np.float64))
            )
        return token_ids

    def log_softmax(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        return logits[self.upload(np.array(rows, np.int64))].log_softmax(-1)

    def rank(
        self, logprobs: Tensor, token_ids: Tensor, counts: Sequence[int]
    ) -> Callable[[], list[Ranking]]:
        chosen = logprobs.gather(1, token_ids.clamp(min=0)[:, None])
        ranks = (logprobs > chosen).sum(1, dtype=torch.int32) + 1
        top = logprobs.topk(min(max(counts), logprobs.shape[1]))
        parts = [self.download(part) for part in (chosen[:, 0], ranks, top.indices, top.values)]
        return lambda: [
            Ranking(logprob, rank, ids[:count], values[:count])
            for count, logprob, rank, ids, values in zip(
                counts, *(part().tolist() for part in parts), strict=True
            )
        ]
