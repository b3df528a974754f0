"""The ops that models are written in. It imports no torch, so nor does a family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

# Opaque to everyone but the back end that made them.
Rows: TypeAlias = Any
Packed: TypeAlias = Any
KvCache: TypeAlias = Any

Activation = Literal["silu", "gelu_tanh"]


class Routing(NamedTuple):
    """Each row goes to its `top_k` likeliest experts, weighted by the softmax of the logits."""

    top_k: int
    # Whether the chosen ones' weights are scaled to add up to 1.
    renormalizes: bool


class Ops(ABC):
    """The steps of a forward pass. Each works on the rows of the current batch."""

    @abstractmethod
    def embed(
        self,
        tokens: Packed,
        positions: Packed | None,
        scale: float = 1,
        first_id: int | None = None,
    ) -> Rows:
        """Each token's row of `tokens` times `scale`, plus its position's row of `positions`.

        With `first_id`, `tokens` is the part of the vocabulary from there, and others get zeros.
        """

    @abstractmethod
    def linear(self, x: Rows, matrix: Packed) -> Rows:
        """If the matrix is `Adapted`, each row also gets its own adapter's update."""

    @abstractmethod
    def add_norm(self, update: Rows | None, residual: Rows, norm: Packed) -> Rows:
        """Adds `update` to `residual` in place, and returns the sum normalized."""

    @abstractmethod
    def activate(self, x: Rows, kind: Activation, gated: bool) -> Rows:
        """If gated, the activation of a row's first half times its second half."""

    def gated_linear(self, x: Rows, matrix: Packed, kind: Activation) -> Rows:
        """A back end may do the two in one pass."""
        return self.activate(self.linear(x, matrix), kind, gated=True)

    @abstractmethod
    def norm_heads(self, qkv: Rows, queries: Packed, keys: Packed, cache: KvCache) -> None:
        """Normalizes each query head and each key head in place."""

    @abstractmethod
    def rotation(
        self, frequencies: Sequence[float], amplitude: float = 1.0, stretch: str | None = None
    ) -> Rows:
        """The rotations for each token's position, with the angles worked out in float64.

        They turn a head's first pairs, and scale those by `amplitude`. If `stretch` names a column,
        pair i of n is slowed by its value to the power i / (n - 1).
        """

    @abstractmethod
    def rotate_and_store(self, qkv: Rows, rotation: Rows | None, cache: KvCache) -> None:
        """Rotates the queries in place, and writes the rotated keys and the values to the cache."""

    @abstractmethod
    def attention(self, qkv: Rows, rotation: Rows | None, cache: KvCache, scale: float) -> Rows:
        """Causal attention of the queries in `qkv`. Keys and values come from the cache alone."""

    @abstractmethod
    def mix_experts(
        self, x: Rows, logits: Rows, up: Packed, down: Packed, routing: Routing, kind: Activation
    ) -> Rows:
        """For each row, the weighted sum of its experts' gated MLPs. No other expert is read."""

    @abstractmethod
    def add_gated(self, total: Rows, x: Rows, gate: Rows | None) -> None:
        """Adds `x` to `total` in place, times the sigmoid of the one number in `gate`."""

    @abstractmethod
    def select_outputs(self, x: Rows) -> Rows:
        """Keeps only the rows of the batch's `outputs`."""

    @abstractmethod
    def exchange(self, x: Rows, change: Callable[[Any], None]) -> None:
        """Has `change` work on the rows' tensor in place, in every pass, as ranks do to sum."""
