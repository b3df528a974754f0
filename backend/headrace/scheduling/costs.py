"""Learns how long a step takes on this machine, from the steps that have run."""

import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from headrace.scheduling.cache_layout import CacheLayout
from headrace.scheduling.sequence import Sequence
from headrace.step import StepPlan

_STEPS_KEPT_OF_A_SIZE = 12
_STEPS_BETWEEN_FITS = 64


class Work(NamedTuple):
    steps: float = 0
    tokens: float = 0
    logits: float = 0
    # Attention is bound by memory for a decode, and by arithmetic for a prompt.
    keys_read: float = 0
    keys_scored: float = 0


def total(parts: Iterable[Work]) -> Work:
    """One step that does all the parts."""
    return Work(*map(sum, zip(Work(steps=1), *parts, strict=True)))


class StepCosts:
    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        # By size, so that a long run of small steps does not crowd out what large ones showed.
        self._seen: dict[int, deque[tuple[Work, float]]] = defaultdict(
            lambda: deque(maxlen=_STEPS_KEPT_OF_A_SIZE)
        )
        self._prices = list(Work())
        self._until_fit = 0
        self.largest_step = 0

    def work(self, sequence: Sequence, tokens: int, logits: int = 1) -> Work:
        """For the sequence's next tokens."""
        first, last = (self._layout.key_work(sequence, ahead) for ahead in (1, tokens))
        return Work(0, tokens, logits, last, tokens * (first + last) / 2)

    def seconds(self, work: Work) -> float:
        return float(sum(map(operator.mul, self._prices, work)))

    def record(self, plan: StepPlan, by_row: Mapping[int, Sequence], seconds: float) -> None:
        """Takes a step that has run, before it is committed."""
        parts = []
        for row, length, samples in zip(plan.rows, plan.lengths, plan.samples, strict=True):
            drafts, scores = len(plan.drafts.get(row, ())), len(plan.scores.get(row, ()))
            parts.append(self.work(by_row[row], length + drafts, samples + drafts + scores))
        work = total(parts)
        self.largest_step = max(self.largest_step, int(work.tokens))
        alike = self._seen[int(work.tokens).bit_length()]
        alike.append((work, seconds))
        self._until_fit -= 1
        # A fit costs little beside a step that holds a prompt.
        if self._until_fit <= 0 or len(alike) < 4 or work.tokens > 2 * work.logits:
            self._fit()

    def _fit(self) -> None:
        """Least squares on relative errors, with no price below zero."""
        self._until_fit = _STEPS_BETWEEN_FITS
        steps = [step for alike in self._seen.values() for step in alike]
        rates = np.array([work for work, _ in steps]) / [[seconds] for _, seconds in steps]
        units = np.linalg.norm(rates, axis=0)
        priced = units > 0
        while True:
            scaled = rates[:, priced] / units[priced]
            # The ridge shares a cost among kinds of work that the steps have not told apart.
            normal = scaled.T @ scaled + 1e-4 * np.eye(scaled.shape[1])
            prices = np.zeros(len(units))
            prices[priced] = np.linalg.solve(normal, scaled.sum(0)) / units[priced]
            if prices.min() >= 0:
                break
            priced[np.argmin(prices * units)] = False
        self._prices = prices.tolist()
