"""What the engine must know of any model to give it a cache and limits."""

from dataclasses import dataclass
from typing import NamedTuple

from headrace.cache_spec import LayerCache
from headrace.step import Columns


class Lengths(NamedTuple):
    """Positions that a model is served with unless told otherwise, and the most that it can be."""

    default: int
    most: int


class DynamicNtk(NamedTuple):
    factor: float
    trained_length: int


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    # For each layer that has a cache: that, and the multiply-adds for each key that a token sees.
    caches: tuple[LayerCache, ...]
    key_work: tuple[int, ...]
    # Multiply-adds that a token takes in all layers, apart from attention.
    token_work: int
    lengths: Lengths
    ntk: DynamicNtk | None = None
    # What it has that keeps its context from rolling, if anything.
    obstacle_to_rolling: str | None = None

    def columns_for(self, prompt_tokens: int) -> Columns:
        if self.ntk is None:
            return Columns()
        beyond = max(0, prompt_tokens / self.ntk.trained_length - 1)
        return Columns(stretch=1 + self.ntk.factor * beyond)
