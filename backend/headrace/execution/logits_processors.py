"""Changes to one sequence's logits before sampling. Each touches only the tokens it concerns."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from headrace.step import SamplingSpec


class LogitsProcessor(Protocol):
    def apply(self, logits: Tensor) -> None:
        """Changes a row of logits in place."""

    def accept(self, token_id: int) -> None:
        """Learns which token was then chosen."""


def processors_for(spec: SamplingSpec, prompt: Sequence[int]) -> list[LogitsProcessor]:
    processors: list[LogitsProcessor] = []
    if spec.logit_bias:
        processors.append(Bias(spec.logit_bias))
    if spec.repetition_penalty != 1:
        processors.append(RepetitionPenalty(spec.repetition_penalty, prompt))
    if spec.presence_penalty or spec.frequency_penalty:
        processors.append(CountPenalty(spec.presence_penalty, spec.frequency_penalty))
    if spec.bad_phrases:
        processors.append(BadPhrases(spec.bad_phrases))
    if spec.min_tokens and spec.stop_token_ids:
        processors.append(MinTokens(spec.min_tokens, spec.stop_token_ids))
    return processors


def _ids(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int64))


def _floats(values: Iterable[float]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.float32))


class Bias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids, self._biases = _ids(biases), _floats(biases.values())

    def apply(self, logits: Tensor) -> None:
        logits.index_add_(0, self._ids, self._biases)

    def accept(self, token_id: int) -> None:
        pass


class RepetitionPenalty:
    """Scales down every token seen so far, in the prompt or the output."""

    def __init__(self, penalty: float, prompt: Sequence[int]) -> None:
        self._penalty = penalty
        self._seen = set(prompt)

    def apply(self, logits: Tensor) -> None:
        ids = _ids(self._seen)
        seen = logits.index_select(0, ids)
        logits.index_copy_(0, ids, (seen / self._penalty).where(seen > 0, seen * self._penalty))

    def accept(self, token_id: int) -> None:
        self._seen.add(token_id)


class CountPenalty:
    """The presence and frequency penalties, which count the output only."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self._counts: Counter[int] = Counter()

    def apply(self, logits: Tensor) -> None:
        penalties = _floats(self._counts.values()) * self._frequency + self._presence
        logits.index_add_(0, _ids(self._counts), -penalties)

    def accept(self, token_id: int) -> None:
        self._counts[token_id] += 1


class BadPhrases:
    """Bans the token that would complete a phrase in the output."""

    def __init__(self, phrases: Sequence[tuple[int, ...]]) -> None:
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for phrase in phrases:
            self._banned_after[phrase[:-1]].append(phrase[-1])
        self._lengths = {len(start) for start in self._banned_after}
        self._recent: deque[int] = deque(maxlen=max(self._lengths))

    def apply(self, logits: Tensor) -> None:
        recent = tuple(self._recent)
        endings = (recent[len(recent) - n :] for n in self._lengths if n <= len(recent))
        banned = (token for ending in endings for token in self._banned_after.get(ending, ()))
        logits.index_fill_(0, _ids(banned), -torch.inf)

    def accept(self, token_id: int) -> None:
        self._recent.append(token_id)


class MinTokens:
    """Bans the tokens that would end the sequence until it is long enough."""

    def __init__(self, min_tokens: int, stop_token_ids: Iterable[int]) -> None:
        self._missing = min_tokens
        self._ids = _ids(stop_token_ids)

    def apply(self, logits: Tensor) -> None:
        if self._missing > 0:
            logits.index_fill_(0, self._ids, -torch.inf)

    def accept(self, token_id: int) -> None:
        self._missing -= 1
