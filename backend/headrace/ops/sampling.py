"""From logits to tokens, where the logits are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

# A row of logits, token ids that all differ, and a number for each or one for all.
_Entries = list[tuple[int, npt.NDArray[np.int64], Any]]
TokenIds = Sequence[int] | npt.NDArray[np.int64]


class Draw(NamedTuple):
    """How to pick from one row of logits. The filters apply in this order."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # In [0, 1): where to land in the cumulative probabilities, taken in token order.
    uniform: float = 0.0


class TopLogprobs(NamedTuple):
    """Where a token stands in a row of log probabilities, and the likeliest tokens there."""

    logprob: float
    rank: int
    top: list[int]
    top_logprobs: list[float]


class SamplingOps(ABC):
    @abstractmethod
    def edit(self, logits: Tensor, edits: "Edits") -> None: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: npt.ArrayLike) -> Tensor:
        """A token for each row and its `Draw`, or -1 if the row has a NaN or no finite maximum."""

    @abstractmethod
    def log_softmax(self, logits: Tensor, rows: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def rank(
        self, logprobs: Tensor, token_ids: Tensor, counts: Sequence[int]
    ) -> Callable[[], list[TopLogprobs]]:
        """Starts to rank a token in each row, with so many of the likeliest. The function waits."""


class Edits:
    """Changes to a step's logits, collected so that a back end makes them for all rows at once.

    The kinds apply in the order of their methods. Only a ban may come twice for one row.
    """

    def __init__(self) -> None:
        self._biases: _Entries = []
        self._factors: _Entries = []
        self._penalties: _Entries = []
        self._bans: _Entries = []
        self.masks: dict[int, bytes] = {}

    def bias(self, row: int, token_ids: TokenIds, values: npt.ArrayLike) -> None:
        self._biases.append((row, np.array(token_ids, np.int64), values))

    def scale_down(self, row: int, token_ids: TokenIds, factor: float) -> None:
        """Divides the positive logits and multiplies the negative ones."""
        self._factors.append((row, np.array(token_ids, np.int64), factor))

    def penalize(self, row: int, token_ids: TokenIds, values: npt.ArrayLike) -> None:
        self._penalties.append((row, np.array(token_ids, np.int64), values))

    def ban(self, row: int, token_ids: TokenIds) -> None:
        self._bans.append((row, np.array(token_ids, np.int64), -np.inf))

    def allow_only(self, row: int, mask: bytes) -> None:
        """A bit for each token, lowest first. Tokens past its end are banned."""
        self.masks[row] = mask

    def packed_masks(self, vocab_size: int) -> npt.NDArray[np.uint8]:
        size = -(-vocab_size // 32) * 4
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in self.masks.values())
        return np.frombuffer(joined, np.uint8).reshape(-1, size)

    def apply_entries(self, logits: Any, place: Callable[[Any], Any], where: Any) -> None:
        """All but the masks, on a numpy array or a tensor. `place` puts an array beside it."""
        changes: list[tuple[_Entries, Callable[[Any, Any], Any]]] = [
            (self._biases, lambda old, value: old + value),
            (self._factors, lambda old, value: where(old > 0, old / value, old * value)),
            (self._penalties, lambda old, value: old - value),
            (self._bans, lambda old, value: value),
        ]
        for entries, change in changes:
            if entries:
                rows, token_ids, values = map(place, _flattened(entries))
                logits[rows, token_ids] = change(logits[rows, token_ids], values)


def _flattened(entries: _Entries) -> tuple[npt.NDArray[Any], ...]:
    rows, token_ids, values = zip(*entries, strict=True)
    counts = [len(each) for each in token_ids]
    spread, end = np.empty(sum(counts), np.float32), 0
    for count, value in zip(counts, values, strict=True):
        spread[end : end + count], end = value, end + count
    return np.repeat(rows, counts), np.concatenate(token_ids), spread
