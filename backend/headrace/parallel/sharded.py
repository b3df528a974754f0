"""One rank's shard of the unchanged decoder. Its ops are wrapped, so that partial results meet."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from headrace.cache_spec import Pool
from headrace.models.decoder import Decoder
from headrace.models.loader import TunedModel
from headrace.ops.backend import Backend, Forward
from headrace.ops.batch import Batch
from headrace.ops.interface import Ops, Packed, Rows
from headrace.parallel.group import Group
from headrace.weights.spec import Cut, matrix_of
from headrace.weights.tensors import NamedTensors


class _Partial(NamedTuple):
    """A weight that has only this rank's inputs, so that the ranks' products must be summed."""

    weight: Packed


class _ShardedOps:
    def __init__(self, ops: Ops, first_word: int, group: Group) -> None:
        self._ops, self._first_word, self._group = ops, first_word, group

    def __getattr__(self, name: str) -> Any:
        """Any op that is given a partial weight has its result summed."""

        def op(*arguments: Any, **settings: Any) -> Any:
            plain = [each.weight if isinstance(each, _Partial) else each for each in arguments]
            result = getattr(self._ops, name)(*plain, **settings)
            is_partial = any(isinstance(each, _Partial) for each in arguments)
            return self._summed(result) if is_partial else result

        return op

    def embed(self, tokens: Packed, positions: Packed | None, scale: float = 1.0) -> Rows:
        once = positions if self._group.rank == 0 else None
        return self._summed(self._ops.embed(tokens, once, scale, self._first_word))

    def _summed(self, x: Rows) -> Rows:
        self._ops.exchange(x, self._group.sum)
        return x


class ShardedModel:
    def __init__(self, model: TunedModel) -> None:
        self.model = model

    def _marked_weights(self) -> list[dict[str, Packed]]:
        weights = [dict(part) for part in self.model.weights]
        for declared, packed in zip(self.model.decoder.weight_map.parts, weights, strict=True):
            for name, weight in declared.items():
                if (matrix := matrix_of(weight)) and matrix.input_cut:
                    packed[name] = _Partial(packed[name])
        return weights

    def compile(
        self, group: Group, backend: Backend, pools: Sequence[Pool], max_tokens: int, max_rows: int
    ) -> Forward:
        """Every rank must call the function with the same batch. Rank 0 gets the logits."""
        model, shape, (rank, ranks) = self.model, self.model.decoder.shape, self.model.shard
        specs = [spec.on_one_of(ranks) for spec in shape.caches]
        caches = list(map(backend.kv_cache, specs, pools))
        words = [Cut(shape.vocab_size).share(each, ranks) for each in range(ranks)]
        widths, weights = list(map(len, words)), self._marked_weights()

        def record(ops: Ops) -> Rows:
            sharded = cast(Ops, _ShardedOps(ops, words[rank].start, group))
            return model.decoder.forward(sharded, weights, caches, model.max_model_len, ranks)

        forward = backend.compile(record, max_tokens, max_rows)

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


def fingerprint(decoder: Decoder, files: Sequence[Path]) -> str:
    """Of the start of every tensor, since a merged adapter changes only some."""
    digest, stored = hashlib.sha256(repr(decoder).encode()), NamedTensors(files, {}).files
    for name in sorted(stored.homes):
        digest.update(repr(stored.tensor(name).flatten()[:256].tolist()).encode())
    return digest.hexdigest()
