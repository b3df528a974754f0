"""Prompt lookup: what followed the sequence's last tokens before is likely to follow again."""

from array import array
from collections.abc import Mapping

from headrace.engine.speculation.drafter import Guess
from headrace.scheduling.sequence import Sequence

# By the length of the match. The speculator corrects these for each sequence.
_CONFIDENCE = {2: 0.3, 3: 0.5, 5: 0.7, 8: 0.85, 16: 0.95}
_SEARCHED_TOKENS = 16384


class NgramDrafter:
    def guess(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, Guess]:
        found = {
            sequence: _look_up(sequence.tokens[-_SEARCHED_TOKENS:] + array("i", drafted))
            for sequence, drafted in drafts.items()
        }
        return {sequence: guess for sequence, guess in found.items() if guess}

    def forget(self, sequence: Sequence) -> None:
        pass


def _look_up(tokens: "array[int]") -> Guess | None:
    """From the latest of the longest matches."""
    text, size = tokens.tobytes(), tokens.itemsize
    guess, end = None, len(text) - size
    for length, confidence in _CONFIDENCE.items():
        ending = text[-length * size :]
        while (start := text.rfind(ending, 0, end)) % size and start > 0:
            end = start + len(ending) - 1  # that match straddles tokens
        if start < 0:
            break
        end = start + len(ending)
        guess = Guess(tokens[end // size], confidence)
    return guess
