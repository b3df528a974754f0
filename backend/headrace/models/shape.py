"""What the engine must know of any model to give it a cache and limits."""

from dataclasses import dataclass
from typing import NamedTuple


class Lengths(NamedTuple):
    """Positions that a model is served with unless told otherwise, and the most that it can be."""

    default: int
    most: int


class Pool(NamedTuple):
    """A layer's KV cache: whose block table it follows, and its size."""

    group: int
    blocks: int


class DynamicNtk(NamedTuple):
    factor: float
    trained_length: int

    def stretch(self, length: int) -> float:
        """How much the slowest rotation is slowed for a request of this length."""
        return 1 + self.factor * max(0, length / self.trained_length - 1)


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    heads: int
    kv_heads: int
    head_dim: int
    # For each layer, the newest tokens that a query sees; 0 is all.
    windows: tuple[int, ...]
    # Multiply-adds that a token takes in all layers, apart from attention.
    token_work: int
    lengths: Lengths
    ntk: DynamicNtk | None = None
    # What it has that keeps its context from rolling, if anything.
    obstacle_to_rolling: str | None = None
