"""What every block declares, and what it gets for a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from headrace.cache_spec import CacheSpec
from headrace.models.rope import Rope
from headrace.ops.interface import KvCache, Ops, Packed, Rows
from headrace.weights.spec import Matrix, Weights


class Context(NamedTuple):
    # Those of its layer, as the back end has packed them.
    weights: Mapping[str, Packed]
    cache: KvCache
    # Layers with the same rope share one.
    rotation: Callable[[Rope], Rows]
    # A block with a cache calls this once that is written. In the last layer, it drops the rows
    # whose logits nobody reads.
    select: Callable[[Rows], Rows]


class Block(ABC):
    rope: Rope | None = None

    @property
    @abstractmethod
    def weights(self) -> Weights: ...

    @property
    def cache(self) -> CacheSpec | None:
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
