"""Weights and the KV cache as they lie on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.cache_spec import CacheSpec, Pool, StateSpec
from headrace.ops.cuda.coded import Coded
from headrace.ops.rounding import hadamard
from headrace.step import BLOCK_TOKENS


class Linear(NamedTuple):
    weight: Tensor | Coded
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
    # In a latent cache, the very same tensor.
    values: Tensor
    # Of int8 ones: [block, head, token], in float32.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None

    @classmethod
    def empty(
        cls, spec: CacheSpec, pool: Pool, dtype: torch.dtype, device: torch.device
    ) -> "Cache":
        shape = (1 if spec.kind == "latent" else 2, pool.blocks, spec.heads, BLOCK_TOKENS)
        tensors = torch.empty(*shape, spec.head_dim, dtype=dtype, device=device).unbind()
        scales = torch.empty(shape, device=device).unbind() if dtype == torch.int8 else ()
        return cls(pool.group, tensors[0], tensors[-1], *scales)

    @property
    def mixed_dims(self) -> int:
        """A key's large dimension would leave no bits to the rest, so it is spread over so many."""
        return 0 if self.key_scales is None else min(self.head_dim & -self.head_dim, 64)

    @property
    def is_latent(self) -> bool:
        return self.values is self.keys

    @property
    def heads(self) -> int:
        return self.keys.shape[1]

    @property
    def head_dim(self) -> int:
        return self.keys.shape[3]

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of the queries, the keys and the values, each [token, head, dimension]."""
        heads = qkv.unflatten(1, (-1, self.head_dim))
        first = heads.shape[1] - (2 - self.is_latent) * self.heads
        return heads[:, :first], heads[:, first : first + self.heads], heads[:, -self.heads :]

    def write(self, blocks: Tensor, places: Tensor, keys: Tensor, values: Tensor) -> None:
        if self.key_scales is not None and self.value_scales is not None:
            keys, self.key_scales[blocks, :, places] = _in_bytes(
                hadamard(keys.float(), self.mixed_dims)
            )
            values, self.value_scales[blocks, :, places] = _in_bytes(values.float())
        # Keys go last, since in a latent cache they are the values too.
        self.values[blocks, :, places], self.keys[blocks, :, places] = values, keys

    def read(self, blocks: Tensor, places: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        keys, values = self.keys[blocks, :, places], self.values[blocks, :, places]
        if self.key_scales is not None and self.value_scales is not None:
            keys = hadamard(keys * self.key_scales[blocks, :, places, None], self.mixed_dims)
            values = values * self.value_scales[blocks, :, places, None]
        return keys.to(dtype), values.to(dtype)


def _in_bytes(heads: Tensor) -> tuple[Tensor, Tensor]:
    scales = heads.abs().amax(-1, keepdim=True) / 127
    return (heads / scales.clamp(min=1e-30)).round().to(torch.int8), scales[..., 0]


class States(NamedTuple):
    """A recurrent layer's cache. Each tensor begins [block, value head]."""

    group: int
    spec: StateSpec
    # From before the block's first token, in float32.
    states: Tensor
    # The query, key, value and two gates of its tokens, after those of the `taps - 1` before them.
    inputs: Tensor
    # The block's place in its sequence.
    indices: Tensor

    @classmethod
    def empty(
        cls, spec: StateSpec, pool: Pool, dtype: torch.dtype, device: torch.device
    ) -> "States":
        def tensor(kind: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(pool.blocks, spec.value_heads, *shape, dtype=kind, device=device)

        states = tensor(torch.float32, spec.key_dim, spec.value_dim)
        inputs = tensor(dtype, spec.taps - 1 + BLOCK_TOKENS, 2 * spec.key_dim + spec.value_dim + 2)
        return cls(pool.group, spec, states, inputs, tensor(torch.int32))


def rotated_pairs(rotation: Tensor | None) -> int:
    return 0 if rotation is None else rotation.shape[2]


def turned(heads: Tensor, angles: Tensor) -> Tensor:
    """`angles` has cosines and then sines where `heads` has its heads."""
    pairs, (cos, sin) = angles.shape[-1], angles.split(1, -2)
    low, high, rest = heads.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(heads.dtype)
