"""What the back ends that compute on the host share. Their work is done when a call returns.

It is written in numpy, since torch would wake threads that compete with the kernels'.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace import resources
from headrace.ops.edits import Edits
from headrace.ops.interface import Backend, Batch, CacheRoom, KvCache, LentBatch, Ranking

# For each byte of a mask, the most that its eight logits may be. Testing bits is far slower.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


def host_cache_room() -> CacheRoom:
    free = resources.free_memory()
    return CacheRoom(default=free // 2, most=free)


class HostBackend(Backend):
    @abstractmethod
    def attend(self, batch: Batch, qkv: Tensor, cache: KvCache, scale: float) -> Tensor: ...

    def lend(self) -> Callable[[Batch], LentBatch]:
        def lent(batch: Batch) -> LentBatch:
            positions = torch.cat([torch.arange(s.start, s.start + s.length) for s in batch.spans])
            ids, outputs = torch.tensor(batch.token_ids), torch.tensor(batch.outputs).long()
            return LentBatch(ids, positions, outputs, partial(self.attend, batch))

        return lent

    def cache_room(self, rehearse: Callable[[], object] | None = None) -> CacheRoom:
        return host_cache_room()

    def upload(self, array: Any) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], Any]:
        copy = tensor.numpy().copy()
        return lambda: copy

    def edit(self, logits: Tensor, edits: Edits) -> None:
        rows, vocab_size = logits.numpy(), logits.shape[1]
        with np.errstate(all="ignore"):  # the sampler reports a row that is no longer finite
            edits.apply_entries(rows, lambda array: array, np.where)
        for row, mask in zip(edits.masks, edits.packed_masks(vocab_size), strict=True):
            np.minimum(rows[row], _CEILINGS.take(mask, 0).ravel()[:vocab_size], out=rows[row])

    def rank(
        self, logprobs: Tensor, token_ids: Tensor, counts: Sequence[int]
    ) -> Callable[[], list[Ranking]]:
        rankings = []
        for tensor, token_id, count in zip(logprobs, token_ids.tolist(), counts, strict=True):
            row, top = tensor.numpy(), list[int]()
            if count:
                top = tensor.topk(min(count, len(row))).indices.tolist()
            rank = int((row > row[token_id]).sum()) + 1
            rankings.append(Ranking(float(row[token_id]), rank, top, row[top].tolist()))
        return lambda: rankings
