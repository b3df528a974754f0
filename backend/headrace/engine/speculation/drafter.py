from collections.abc import Mapping
from typing import NamedTuple, Protocol

from headrace.scheduling.sequence import Sequence


class Guess(NamedTuple):
    token_id: int
    # The drafter's own idea of the chance that it is right.
    confidence: float


class Drafter(Protocol):
    def guess(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, Guess]:
        """The token after each sequence's tokens and its drafts so far, where it has one."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""
