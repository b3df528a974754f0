"""What a layer keeps of a sequence. Layers with equal specs share a block table and a pool."""

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class CacheSpec:
    """Keys and values for each token, in pages. A back end gives their type, and so their bytes."""

    heads: int
    head_dim: int
    # The newest tokens that a query sees, itself included; 0 is all.
    window: int = 0
    # Whether its newest tokens can be dropped again, as rejected drafts must be.
    can_rewind: bool = True

    def on_one_of(self, ranks: int) -> "CacheSpec":
        """With fewer heads than ranks, each head is on several."""
        return replace(self, heads=max(1, self.heads // ranks))


class Pool(NamedTuple):
    """Where a layer's cache lies: whose block table it follows, and how many blocks it has."""

    group: int
    blocks: int
