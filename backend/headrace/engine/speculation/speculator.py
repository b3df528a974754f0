"""Adds drafts to a step for as long as they are likely to save more time than they take."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from headrace.engine.speculation.drafter import Drafter
from headrace.scheduling.costs import StepCosts, Work, total
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.sequence import Sequence
from headrace.step import StepPlan, StepResult

DRAFTS_A_STEP = 32
_DRAFTS_A_SEQUENCE = 16
# Of a sequence's record, each step. So one whose drafts were refused gets another try in time.
_MEMORY = 0.99
# Chances and costs are both rough, so a draft must promise more than to break even.
_CAUTION = 1.3
_PRIOR_GUESSES, _PRIOR_CHANCE = 1.0, 0.7


@dataclass
class _Record:
    """How one sequence's recent guesses have fared."""

    tried: float = 0.0
    expected: float = 0.0
    right: float = 0.0
    # Those of the drafts in the current step.
    confidences: list[float] = field(default_factory=list)

    def hope(self, chance_so_far: float, checking: float) -> float:
        """The tokens that asking for one more guess can be expected to gain."""
        usual = (self.right + _PRIOR_GUESSES * _PRIOR_CHANCE) / (self.tried + _PRIOR_GUESSES)
        return usual * max(0.0, chance_so_far - checking)

    def chance(self, confidence: float) -> float:
        trust = (self.right + _PRIOR_GUESSES) / (self.expected + _PRIOR_GUESSES)
        # Good luck shrinks the doubt in a guess, but cannot make a weak one sure.
        return min(confidence * trust, 1 - (1 - confidence) / min(max(trust, 1), 1.5))

    def settle(self, accepted: int) -> None:
        # Drafts behind a refused one were never judged.
        judged, self.confidences = self.confidences[: accepted + 1], []
        self.tried = _MEMORY * self.tried + len(judged)
        self.expected = _MEMORY * self.expected + sum(judged)
        self.right = _MEMORY * self.right + accepted


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler, costs: StepCosts) -> None:
        self.drafter = drafter
        self._scheduler = scheduler
        self._costs = costs
        self._records: dict[Sequence, _Record] = defaultdict(_Record)
        self._guess_seconds = 0.0
        self.drafted = self.accepted = 0

    def add_drafts(self, plan: StepPlan) -> None:
        decodes = [self._scheduler.by_row[row] for row in plan.rows]
        # A step that holds a prompt has no arithmetic to spare.
        if any(sequence.gap > 1 for sequence in decodes):
            return
        drafts = self._draft(decodes)
        for row, sequence in zip(plan.rows, decodes, strict=True):
            if drafts[sequence]:
                plan.drafts[row] = drafts[sequence]
                plan.new_blocks += sequence.take_new_blocks()

    def learn(self, plan: StepPlan, result: StepResult) -> None:
        for row in plan.rows:
            accepted = len(result.after_drafts.get(row, ()))
            self._records[self._scheduler.by_row[row]].settle(accepted)
            self.drafted += len(plan.drafts.get(row, ()))
            self.accepted += accepted

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.drafter.forget(sequence)

    def _draft(self, decodes: list[Sequence]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in decodes}
        step_seconds = self._costs.seconds(total(self._costs.work(each, 1) for each in decodes))
        if not step_seconds:
            return drafts
        # Costs are in tokens: those that plain steps would give in the same time.
        rate = len(decodes) / step_seconds
        checking = _CAUTION * rate * self._costs.seconds(Work(tokens=1, logits=1))
        room = min(DRAFTS_A_STEP, self._scheduler.kv.layout.max_chunk - len(decodes))
        # For those still drafting, the chance that all their drafts are right.
        chances = dict.fromkeys(decodes, 1.0)
        self._guess_seconds *= _MEMORY
        for depth in range(_DRAFTS_A_SEQUENCE):
            hopes = [self._records[each].hope(chance, checking) for each, chance in chances.items()]
            if not room or sum(hopes) <= rate * self._guess_seconds:
                break
            start = time.perf_counter()
            guesses = self.drafter.guess({each: drafts[each] for each in chances})
            # A first guess may have had a whole prompt to catch up on, which is no guide.
            seconds = min(time.perf_counter() - start, step_seconds)
            self._guess_seconds += (seconds - self._guess_seconds) / 8
            earlier, chances = chances, {}
            for sequence, (token_id, confidence) in guesses.items():
                chance = earlier[sequence] * self._records[sequence].chance(confidence)
                if chance > checking and room and self._scheduler.kv.lend(sequence, depth + 1):
                    chances[sequence], room = chance, room - 1
                    drafts[sequence].append(token_id)
                    self._records[sequence].confidences.append(confidence)
        return drafts
