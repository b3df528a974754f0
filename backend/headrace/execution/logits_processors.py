"""Changes to one sequence's logits before sampling. Each names only the tokens it concerns."""

from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from headrace.ops.sampling import Edits
from headrace.step import SamplingSpec


class Constraint(Protocol):
    """One sequence's way through a grammar."""

    def mask(self) -> bytes | None:
        """A bit for each token that may come next, lowest first. None allows all."""

    def accept(self, token_id: int) -> None: ...


class Guide(Protocol):
    """A request's grammar. It has state, so it goes to the runner beside the plan, not in it."""

    @property
    def failure(self) -> str | None:
        """Why it allows no more tokens, if it has given up."""

    def start(self) -> Constraint: ...


class LogitsProcessor(Protocol):
    def edit(self, edits: Edits, row: int) -> None:
        """Says what to change in the sequence's row of logits."""

    def accept(self, token_id: int) -> None:
        """Learns which token was then chosen."""


def processors_for(
    spec: SamplingSpec, prompt: Sequence[int], guide: Guide | None
) -> list[LogitsProcessor]:
    processors: list[LogitsProcessor] = []
    if spec.logit_bias:
        processors.append(Bias(spec.logit_bias))
    if spec.repetition_penalty != 1:
        processors.append(RepetitionPenalty(spec.repetition_penalty, prompt))
    if spec.presence_penalty or spec.frequency_penalty:
        processors.append(CountPenalty(spec.presence_penalty, spec.frequency_penalty))
    if spec.banned_after:
        processors.append(BadPhrases(spec.banned_after))
    if spec.min_tokens and spec.stop_token_ids:
        processors.append(MinTokens(spec.min_tokens, spec.stop_token_ids))
    if guide:
        processors.append(Constrained(guide.start()))
    return processors


class Bias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids = np.fromiter(biases, np.int64)
        self._biases = np.fromiter(biases.values(), np.float32)

    def edit(self, edits: Edits, row: int) -> None:
        edits.bias(row, self._ids, self._biases)

    def accept(self, token_id: int) -> None:
        pass


class RepetitionPenalty:
    """Scales down every token seen so far, in the prompt or the output."""

    def __init__(self, penalty: float, prompt: Sequence[int]) -> None:
        self._penalty = penalty
        self._seen = set(prompt)
        # Kept beside the set, which would take far longer to turn into an array at each step.
        self._ids = array("q", self._seen)

    def edit(self, edits: Edits, row: int) -> None:
        edits.scale_down(row, self._ids, self._penalty)

    def accept(self, token_id: int) -> None:
        if token_id not in self._seen:
            self._seen.add(token_id)
            self._ids.append(token_id)


class CountPenalty:
    """The presence and frequency penalties, which count the output only."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self._places: dict[int, int] = {}
        self._ids, self._counts = array("q"), array("f")

    def edit(self, edits: Edits, row: int) -> None:
        counts = np.array(self._counts, np.float32)
        edits.penalize(row, self._ids, counts * self._frequency + self._presence)

    def accept(self, token_id: int) -> None:
        if token_id not in self._places:
            self._places[token_id] = len(self._ids)
            self._ids.append(token_id)
            self._counts.append(0)
        self._counts[self._places[token_id]] += 1


class BadPhrases:
    """Bans the token that would complete a phrase in the output."""

    def __init__(self, banned_after: Mapping[tuple[int, ...], Sequence[int]]) -> None:
        self._banned_after = banned_after
        self._lengths = {len(start) for start in self._banned_after}
        self._recent: deque[int] = deque(maxlen=max(self._lengths))

    def edit(self, edits: Edits, row: int) -> None:
        recent = tuple(self._recent)
        endings = (recent[len(recent) - n :] for n in self._lengths if n <= len(recent))
        edits.ban(row, [token for end in endings for token in self._banned_after.get(end, ())])

    def accept(self, token_id: int) -> None:
        self._recent.append(token_id)


class MinTokens:
    """Bans the tokens that would end the sequence until it is long enough."""

    def __init__(self, min_tokens: int, stop_token_ids: Iterable[int]) -> None:
        self._missing = min_tokens
        self._ids = np.fromiter(stop_token_ids, np.int64)

    def edit(self, edits: Edits, row: int) -> None:
        if self._missing > 0:
            edits.ban(row, self._ids)

    def accept(self, token_id: int) -> None:
        self._missing -= 1


class Constrained:
    """Bans the tokens that a grammar does not allow next."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint

    def edit(self, edits: Edits, row: int) -> None:
        if (mask := self._constraint.mask()) is not None:
            edits.allow_only(row, mask)

    def accept(self, token_id: int) -> None:
        self._constraint.accept(token_id)
