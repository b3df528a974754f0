"""A step budget that also keeps to a target inter-token latency."""

import bisect

from headrace.scheduling.budget import StepBudget
from headrace.scheduling.cache_layout import CacheLayout
from headrace.scheduling.costs import StepCosts, Work, total
from headrace.scheduling.sequence import Sequence
from headrace.step import BLOCK_TOKENS

# Steps scatter around their estimate, so they aim below the target.
_AIM = 0.85


class ItlBudget(StepBudget):
    def __init__(self, costs: StepCosts, target_seconds: float, layout: CacheLayout) -> None:
        super().__init__(layout)
        self._costs = costs
        self._seconds = _AIM * target_seconds

    def _affordable(self, sequence: Sequence) -> int:
        most = super()._affordable(sequence)
        if not any(each.gap == 1 for each in self._granted):
            return most  # no decode is waiting for this step
        mine = self._granted.get(sequence, 0)
        others = total(
            self._work(each, n) for each, n in self._granted.items() if each is not sequence
        )
        # An estimate is trusted only a little beyond the steps that it came from.
        tried = max(2 * self._costs.largest_step, BLOCK_TOKENS)
        fitting = bisect.bisect_right(
            range(1, min(most, tried - int(others.tokens) - mine) + 1),
            self._seconds - self._costs.seconds(others),
            key=lambda more: self._costs.seconds(self._work(sequence, mine + more)),
        )
        # Even if the decodes alone miss the target, one prompt advances.
        nobody_advances = all(each.gap == 1 for each in self._granted)
        return max(fitting, min(most, 1) if nobody_advances else 0)

    def _work(self, sequence: Sequence, tokens: int) -> Work:
        logits = tokens if sequence.scores_next else int(tokens == sequence.gap)
        return self._costs.work(sequence, tokens, logits)
