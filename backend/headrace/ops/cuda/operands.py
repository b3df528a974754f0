"""Weights and the KV cache as they lie on the device."""

from typing import NamedTuple

from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class NormWeights(NamedTuple):
    # In float32.
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


class Cache(NamedTuple):
    group: int
    # Each [block, head, token, dimension], so that a head's part of a block is one piece.
    keys: Tensor
    values: Tensor

    @property
    def heads(self) -> int:
        return self.keys.shape[1]

    @property
    def head_dim(self) -> int:
        return self.keys.shape[3]

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of the queries, the keys and the values, each [token, head, dimension]."""
        heads = qkv.unflatten(1, (-1, self.head_dim))
        return tuple(heads.split([heads.shape[1] - 2 * self.heads, self.heads, self.heads], 1))


def rotated_pairs(rotation: Tensor | None) -> int:
    return 0 if rotation is None else rotation.shape[2]
