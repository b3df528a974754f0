"""What a back end provides. Each keeps weights, activations and the KV cache in its own form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headrace.ops.edits import Edits
from headrace.ops.quantized import Format, Quantized, no_quantization
from headrace.step import Retention

# Opaque to everyone but the back end that made them.
Rows: TypeAlias = Any
Matrix: TypeAlias = Any
Norm: TypeAlias = Any
KvCache: TypeAlias = Any

Activation = Literal["silu", "gelu_tanh"]


class Span(NamedTuple):
    """Consecutive tokens of the sequence whose blocks are in `row` of the block tables."""

    row: int
    start: int
    length: int
    # For each cache group.
    retentions: tuple[Retention, ...] = (Retention(),)
    # For dynamic NTK: how much the sequence's slowest rotation is slowed.
    stretch: float = 1.0


@dataclass(frozen=True)
class Spans:
    """Spans in columns, which a large batch is far cheaper to build and to read in."""

    rows: Sequence[int]
    starts: Sequence[int]
    lengths: Sequence[int]
    retentions: Sequence[tuple[Retention, ...]]
    stretches: Sequence[float]

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Spans":
        return spans if isinstance(spans, cls) else cls(*zip(*spans, strict=True))

    def __iter__(self) -> Iterator[Span]:
        return map(Span, self.rows, self.starts, self.lengths, self.retentions, self.stretches)


@dataclass(frozen=True)
class Batch:
    """One flat ragged batch: the tokens of all spans in order, with no padding."""

    token_ids: list[int]
    spans: list[Span] | Spans
    # By cache group, row and `step.table_entry`.
    block_tables: npt.NDArray[np.int32]
    # Indices of the tokens whose logits someone will read.
    outputs: list[int]
    # The flat indices at which the tables differ from the last batch's. None if unknown.
    changed: list[int] | None = None
    # The last step's samples, which the `step.AWAITED` ones among the token ids stand for.
    awaited: Tensor | None = None


class LentBatch(NamedTuple):
    """A batch for a model that does all but attention by itself."""

    token_ids: Tensor
    positions: Tensor
    outputs: Tensor
    # Stores and attends at once. It takes rotated qkv rows, a cache and a scale.
    attend: Callable[[Tensor, KvCache, float], Tensor]


class Draw(NamedTuple):
    """How to pick from one row of logits. The filters apply in this order."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # In [0, 1): where to land in the cumulative probabilities, taken in token order.
    uniform: float = 0.0

    @classmethod
    def each_in(cls, draws: npt.ArrayLike) -> list["Draw"]:
        rows = np.asarray(draws, np.float64).tolist()
        return [cls(temperature, int(top_k), *rest) for temperature, top_k, *rest in rows]


class Ranking(NamedTuple):
    """Where a token stands in a row of log probabilities, and the likeliest tokens there."""

    logprob: float
    rank: int
    top: list[int]
    top_logprobs: list[float]


class CacheRoom(NamedTuple):
    """Bytes for the KV cache."""

    default: int
    most: int


class Ops(ABC):
    """The steps of a forward pass. Each works on the rows of the current batch."""

    @abstractmethod
    def embed(
        self,
        tokens: Matrix,
        positions: Matrix | None,
        scale: float = 1.0,
        first_id: int | None = None,
    ) -> Rows:
        """Each token's row of `tokens` times `scale`, plus its position's row of `positions`.

        With `first_id`, `tokens` is the part of the vocabulary from there, and others get zeros.
        """

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def add_norm(self, update: Rows | None, residual: Rows, norm: Norm) -> Rows:
        """Adds `update` to `residual` in place, and returns the sum normalized."""

    @abstractmethod
    def activate(self, x: Rows, kind: Activation, gated: bool) -> Rows:
        """If gated, the activation of a row's first half times its second half."""

    @abstractmethod
    def norm_heads(self, qkv: Rows, queries: Norm, keys: Norm, cache: KvCache) -> None:
        """Normalizes each query head and each key head in place."""

    @abstractmethod
    def rotation(self, frequencies: Sequence[float], stretches: bool = False) -> Rows:
        """The rotations for each token's position, with the angles worked out in float64.

        If it stretches, pair i of n is slowed by its span's `stretch` to the power i / (n - 1).
        """

    @abstractmethod
    def rotate_and_store(self, qkv: Rows, rotation: Rows | None, cache: KvCache) -> None:
        """Rotates the queries in place, and writes the rotated keys and the values to the cache."""

    @abstractmethod
    def attention(self, qkv: Rows, rotation: Rows | None, cache: KvCache, scale: float) -> Rows:
        """Causal attention of the queries in `qkv`. Keys and values come from the cache alone."""

    @abstractmethod
    def select_outputs(self, x: Rows) -> Rows:
        """Keeps only the rows of the batch's `outputs`."""

    @abstractmethod
    def exchange(self, x: Rows, change: Callable[[Tensor], None]) -> None:
        """Has `change` work on the rows in place, in every pass, as ranks do to sum them."""


class Backend(ABC):
    description: str
    threads: int = 1
    device = torch.device("cpu")
    dtype = torch.float32
    # Whether calls only queue work on a device. Only then may a batch have awaited tokens.
    queues_work = False

    @abstractmethod
    def pack_matrix(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Matrix:
        """Takes a weight of shape [outputs, inputs]: float32, float16, bfloat16 or quantized.

        Each row of inputs is rounded by itself: to 16 bits for int8 weights, and to 8 bits in
        the weights' groups for int4.
        """

    def quantize(self, weight: Tensor, to: Format) -> Quantized:
        raise no_quantization(to.name)

    @abstractmethod
    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Norm:
        """LayerNorm if centered, else RMSNorm."""

    @abstractmethod
    def kv_block_bytes(self, heads: int, head_dim: int) -> int: ...

    @abstractmethod
    def kv_cache(self, group: int, blocks: int, heads: int, head_dim: int) -> KvCache:
        """One layer's keys and values, laid out by the block table of cache group `group`."""

    @abstractmethod
    def compile(
        self, forward: Callable[[Ops], Rows], max_tokens: int, max_outputs: int
    ) -> Callable[[Batch], Tensor]:
        """Makes a function that runs `forward` on a batch and returns the outputs' rows.

        A back end may call `forward` only once and replay its ops, so `forward` must not depend
        on the batch. A result is valid until the next call.
        """

    @abstractmethod
    def lend(self) -> Callable[[Batch], LentBatch]:
        """Instead of `compile`, for one model that is not written in our ops."""

    @abstractmethod
    def cache_room(self, rehearse: Callable[[], object] | None = None) -> CacheRoom:
        """What the weights leave, and a step too if `rehearse` runs the largest one.

        Whatever that gives back is kept until the memory has been measured.
        """

    def failure(self) -> str | None:
        """Why its device can do no more work, if so. Any thread may ask."""
        return None

    def progress(self) -> int:
        """A count that rises op by op, if it can tell. Any thread may ask."""
        return 0

    @abstractmethod
    def upload(self, array: npt.NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def download(self, tensor: Tensor) -> Callable[[], npt.NDArray[Any]]:
        """Starts a copy to the host. The function waits for it."""

    @abstractmethod
    def edit(self, logits: Tensor, edits: Edits) -> None: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: npt.ArrayLike) -> Tensor:
        """A token for each row and its `Draw`, or -1 if the row has a NaN or no finite maximum."""

    @abstractmethod
    def log_softmax(self, logits: Tensor, rows: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def rank(
        self, logprobs: Tensor, token_ids: Tensor, counts: Sequence[int]
    ) -> Callable[[], list[Ranking]]:
        """Starts to rank a token in each row, with so many of the likeliest. The function waits."""
