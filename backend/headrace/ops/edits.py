"""Changes to a step's logits, collected so that a back end makes them for all rows at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

# A row of logits, token ids that all differ, and a number for each or one for all.
_Entries = list[tuple[int, npt.NDArray[np.int64], Any]]
TokenIds = Sequence[int] | npt.NDArray[np.int64]


class Edits:
    """The kinds apply in the order of their methods. Only a ban may come twice for one row."""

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
        size = -(-vocab_size // 8)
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
