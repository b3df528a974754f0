"""What a layer keeps of a sequence. Layers with equal specs share a block table and a pool."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

CacheKind = Literal["paged", "latent", "recurrent"]


@dataclass(frozen=True)
class CacheSpec:
    """Keys and values for each token, in pages. A back end gives their type, and so their bytes."""

    heads: int
    head_dim: int
    # The newest tokens that a query sees, itself included; 0 is all.
    window: int = 0
    # A latent is a key that is its own value, and so is stored once.
    kind: CacheKind = "paged"

    def on_one_of(self, ranks: int) -> "CacheSpec":
        """With fewer heads than ranks, each head is on several."""
        return replace(self, heads=max(1, self.heads // ranks))


@dataclass(frozen=True)
class StateSpec:
    """A block has a recurrent state from before its first token, and what its tokens add to that.

    So a sequence needs only its newest block, and any of that block's tokens can be computed anew.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # Of the convolution before it.
    taps: int
    # A token needs the block of the one before it.
    window: ClassVar[int] = 2
    kind: ClassVar[CacheKind] = "recurrent"

    def on_one_of(self, ranks: int) -> "StateSpec":
        key_heads, value_heads = self.key_heads // ranks, self.value_heads // ranks
        return replace(self, key_heads=key_heads, value_heads=value_heads)


LayerCache = CacheSpec | StateSpec


class Pool(NamedTuple):
    """Where a layer's cache lies: whose block table it follows, and how many blocks it has."""

    group: int
    blocks: int


class CacheGroupInfo(NamedTuple):
    """What a user is told of a cache group."""

    kind: CacheKind
    layers: int
    window: int
    blocks: int
    # In all its layers, on one rank.
    block_bytes: int
