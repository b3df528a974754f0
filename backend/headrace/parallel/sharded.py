"""One rank's shard of the unchanged decoder. Its ops are wrapped, so that partial results meet."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from headrace.models.architecture import Architecture
from headrace.models.decoder import Decoder
from headrace.models.loading import load_decoder
from headrace.models.shape import Pool
from headrace.models.sharding import Shard
from headrace.models.weight_files import WeightFiles
from headrace.ops.interface import Backend, Batch, Matrix, Ops, Rows
from headrace.parallel.group import Group


class _Partial(NamedTuple):
    """A matrix that has only this rank's inputs."""

    matrix: Matrix


class _ShardedOps:
    def __init__(self, ops: Ops, shard: Shard, group: Group) -> None:
        self._ops, self._shard, self._group = ops, shard, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, tokens: Matrix, positions: Matrix | None, scale: float = 1.0) -> Rows:
        once = positions if self._shard.rank == 0 else None
        return self._summed(self._ops.embed(tokens, once, scale, self._shard.words.start))

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        if isinstance(matrix, _Partial):
            return self._summed(self._ops.linear(x, matrix.matrix))
        return self._ops.linear(x, matrix)

    def _summed(self, x: Rows) -> Rows:
        self._ops.exchange(x, self._group.sum)
        return x


@dataclass(frozen=True)
class ShardedDecoder:
    decoder: Decoder
    shard: Shard
    # The same on ranks that have the same model.
    fingerprint: str

    @classmethod
    def load(
        cls, shard: Shard, quantization: str, files: Sequence[Path], backend: Backend
    ) -> "ShardedDecoder":
        whole = shard.architecture
        decoder = load_decoder(whole, quantization, files, backend, shard)
        layers = [
            replace(
                each, attention_out=_Partial(each.attention_out), mlp_out=_Partial(each.mlp_out)
            )
            for each in decoder.layers
        ]
        own = replace(whole, kv_heads=shard.kv_heads)
        return cls(
            replace(decoder, architecture=own, layers=layers), shard, _fingerprint(whole, files)
        )

    def compile(
        self,
        group: Group,
        backend: Backend,
        pools: Sequence[Pool],
        max_tokens: int,
        max_outputs: int,
    ) -> Callable[[Batch], Tensor]:
        """Every rank must call the function with the same batch. Rank 0 gets the logits."""
        caches, shard = self.decoder.caches(backend, pools), self.shard
        widths = [len(replace(shard, rank=rank).words) for rank in range(shard.size)]
        forward = backend.compile(
            lambda ops: self.decoder.forward(cast(Ops, _ShardedOps(ops, shard, group)), caches),
            max_tokens,
            max_outputs,
        )

        def logits(batch: Batch) -> Tensor:
            own = forward(batch)
            if not batch.outputs:
                return own.new_empty(0, sum(widths))
            parts = group.to_rank_0(
                functional.pad(own, (0, max(widths) - own.shape[1])).contiguous()
            )
            cut = [part[:, :width] for part, width in zip(parts, widths, strict=False)]
            return torch.cat(cut, 1) if cut else own

        return logits


def _fingerprint(architecture: Architecture, files: Sequence[Path]) -> str:
    """Of the start of every tensor, since a merged adapter changes only some."""
    digest, stored = hashlib.sha256(repr(architecture).encode()), WeightFiles(files)
    for name in sorted(stored.homes):
        digest.update(repr(stored.tensor(name).flatten()[:256].tolist()).encode())
    return digest.hexdigest()
