"""Which part of each matrix a rank holds: its heads, its MLP columns and its share of the words."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from headrace.errors import InvalidOptionError, NotTunedError
from headrace.models.architecture import Architecture, LayerSource, MatrixSource
from headrace.models.families import read_architecture

# Quantized weights share a scale among so many inputs at most, and can be cut only between those.
_COLUMN_UNIT = 64


class Part(NamedTuple):
    outputs: tuple[range, ...]
    inputs: range
    # Where the ranks' products are summed, only one may add the bias.
    has_bias: bool = True


def shardable_architecture(folder: Path, size: int) -> Architecture:
    try:
        architecture = read_architecture(folder)
    except NotTunedError as reason:
        raise InvalidOptionError(
            f"tensor_parallel_size is {size}, which needs the tuned decoder, and the model does not"
            f" run on that since {reason}; leave the option out"
        ) from None
    heads, kv_heads = architecture.shape.heads, architecture.kv_heads
    sizes = [
        each
        for each in range(1, heads + 1)
        if heads % each == 0 and (kv_heads % each == 0 or each % kv_heads == 0)
    ]
    if size not in sizes:
        raise InvalidOptionError(
            f"tensor_parallel_size is {size}, but the model's {heads} heads and {kv_heads} KV heads"
            f" cannot be shared evenly among so many; use one of {', '.join(map(str, sizes))}"
        )
    return architecture


@dataclass(frozen=True)
class Shard:
    architecture: Architecture
    rank: int
    size: int

    @property
    def kv_heads(self) -> int:
        """With fewer than there are ranks, each is on several."""
        return max(1, self.architecture.kv_heads // self.size)

    @property
    def words(self) -> range:
        return self._share(self.architecture.vocab_size)

    def part_of(self, owner: Architecture | LayerSource, name: str) -> Part | None:
        """None for what every rank holds whole."""
        source = getattr(owner, name)
        if not isinstance(source, MatrixSource) or name == "position_embedding":
            return None
        inputs, outputs = range(source.inputs), (range(source.outputs),)
        if isinstance(owner, Architecture):
            return Part((self.words,), inputs)
        queries = self._share(owner.attention_out.inputs)
        hidden = owner.mlp_out.inputs
        columns = self._share(hidden, _COLUMN_UNIT if hidden >= _COLUMN_UNIT * self.size else 1)
        if name == "qkv":
            head_dim, kv_heads = self.architecture.head_dim, self.architecture.kv_heads
            first = owner.attention_out.inputs + self.rank * kv_heads // self.size * head_dim
            keys = range(first, first + self.kv_heads * head_dim)
            return Part((queries, keys, _shifted(keys, kv_heads * head_dim)), inputs)
        if name == "mlp_in":
            starts = range(0, source.outputs, hidden)
            return Part(tuple(_shifted(columns, start) for start in starts), inputs)
        return Part(outputs, queries if name == "attention_out" else columns, self.rank == 0)

    def _share(self, count: int, unit: int = 1) -> range:
        units = -(-count // unit)
        start, stop = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, count))


def _shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)
