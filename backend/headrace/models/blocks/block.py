"""What every block declares, and what it gets for a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from headrace.cache_spec import LayerCache
from headrace.models.rope import Rope
from headrace.ops.interface import KvCache, Ops, Packed, Rows, Runs
from headrace.weights.spec import Matrix, Weights


class Context(NamedTuple):
    # Those of its layer, as the back end has packed them.
    weights: Mapping[str, Packed]
    cache: KvCache
    # Layers with the same rope share one.
    rotation: Callable[[Rope], Rows]
    # A block with a cache calls this once that is written. In the last layer that has one, it
    # drops the rows whose logits nobody reads.
    select: Callable[[Rows], Rows]
    # The heads are shared among so many.
    ranks: int = 1
    # What per-layer embeddings have for this layer.
    layer_input: Callable[[], Rows] = lambda: None


@cache
def side_by_side(heads: int, head_dim: int, part: range) -> Runs:
    """The same columns of each head."""
    starts = range(0, heads * head_dim, head_dim)
    return tuple(range(start + part.start, start + part.stop) for start in starts)


class Block(ABC):
    rope: Rope | None = None
    # The index of an earlier layer whose cache it reads.
    shares_cache_of: int | None = None

    @property
    @abstractmethod
    def weights(self) -> Weights: ...

    @property
    def cache(self) -> LayerCache | None:
        return None

    @property
    def token_work(self) -> int:
        """Multiply-adds for each token."""
        matrices = (each for each in self.weights.values() if isinstance(each, Matrix))
        return sum(each.inputs * each.outputs for each in matrices)

    @property
    def key_work(self) -> int:
        """Multiply-adds for each earlier token that a token sees."""
        return 0

    @abstractmethod
    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows: ...
