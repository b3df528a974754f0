"""Guesses from a smaller model. It has a cache of its own, and catches up only when asked."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

from headrace.engine.speculation.drafter import Guess
from headrace.engine.startup.model import LoadedModel
from headrace.execution.draws import Draws
from headrace.models.shape import ModelShape
from headrace.scheduling.costs import StepCosts, Work
from headrace.scheduling.sequence import Sequence
from headrace.step import StepPlan

# A first estimate that a guess is right, which the speculator corrects by each sequence's record.
# Two models agree more often than either is sure, and even a sure one can be wrong.
_LEAST_CHANCE, _MOST_CHANCE = 0.4, 0.95


@dataclass
class _Shadow:
    """Its `computed` counts confirmed tokens only, so no window slides on a wrong guess."""

    sequence: Sequence
    # Tokens in the cache, guesses included.
    written: int = 0


class ModelDrafter:
    def __init__(
        self, parts: LoadedModel, target: ModelShape, costs: StepCosts, seconds: float
    ) -> None:
        """A pass gets about so many `seconds`, going by the target's `costs` and its size."""
        self._costs = costs
        self._target_seconds = seconds * target.token_work / parts.shape.token_work
        self.parts = parts
        self._shared_vocab_size = min(parts.shape.vocab_size, target.vocab_size)
        self._free_rows = list(range(parts.max_num_seqs))
        self._draws = Draws(parts.max_num_seqs)
        self._shadows: dict[Sequence, _Shadow] = {}

    def guess(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, Guess]:
        # No step has a price at first, and then any number is affordable.
        affordable = self._target_seconds / (self._costs.seconds(Work(tokens=1)) or math.ulp(1))
        # After a run of accepted drafts, each sequence is two tokens behind.
        room = int(min(self.parts.kv.layout.max_chunk, max(affordable, 2 * len(drafts))))
        plan, planned = StepPlan(), []
        for target, drafted in drafts.items():
            if self._plan_chunk(target, drafted, room - len(plan.token_ids), plan):
                planned.append(target)
        logits, backend = self.parts.runner.logits(plan), self.parts.backend
        if not (guessing := list(compress(planned, plan.samples))):
            return {}
        # With the target's own random numbers, a sampled guess has a chance too.
        positions = [len(each.tokens) + len(drafts[each]) for each in guessing]
        draws = self._draws.at(plan.sampling_rows(), positions)
        logprobs = backend.log_softmax(logits, range(len(guessing)))
        token_ids = backend.sample(logits, draws)
        rankings = backend.rank(logprobs, token_ids, [0] * len(guessing))()
        return {
            target: Guess(token, _confidence(ranking.logprob))
            for target, token, ranking in zip(guessing, token_ids.tolist(), rankings, strict=True)
            if 0 <= token < self._shared_vocab_size
        }

    def forget(self, sequence: Sequence) -> None:
        if (shadow := self._shadows.pop(sequence, None)) and shadow.sequence.row is not None:
            self.parts.kv.release(shadow.sequence)
            self._free_rows.append(shadow.sequence.row)

    def _plan_chunk(self, target: Sequence, drafted: list[int], room: int, plan: StepPlan) -> bool:
        if len(target.tokens) + len(drafted) > self.parts.limits.sequence_tokens:
            if not drafted:  # it has outgrown this cache, whose blocks others can use
                self.forget(target)
            return False
        if target not in self._shadows:
            row = self._free_rows.pop()
            self._draws.admit(row, target.sampling)
            fresh = Sequence(array("i"), cache_salt=None, row=row)
            self.parts.kv.open(fresh)
            self._shadows[target] = _Shadow(fresh)
            plan.arrivals.append(fresh.arrival())
        shadow = self._shadows[target]
        own = shadow.sequence
        if not drafted:
            self._keep_what_was_right(shadow, target)
        own.tokens[own.computed :] = target.tokens[own.computed :] + array("i", drafted)
        self.parts.kv.grow(own, drafts=len(drafted))
        end = min(own.computed + own.ready, shadow.written + room)
        if end <= shadow.written:
            return False
        # Ids that only pad the larger vocabulary mean nothing to either model.
        token_ids = [token % self._shared_vocab_size for token in own.tokens[shadow.written : end]]
        assert own.row is not None
        plan.add(own.row, shadow.written, token_ids, samples=end == len(own.tokens))
        plan.new_blocks += own.take_new_blocks()
        shadow.written = end
        return True

    def _keep_what_was_right(self, shadow: _Shadow, target: Sequence) -> None:
        own = shadow.sequence
        right, most = own.computed, min(shadow.written, len(target.tokens) - 1)
        while right < most and own.tokens[right] == target.tokens[right]:
            right += 1
        self.parts.kv.advance([(own, right - own.computed)])
        shadow.written = right


def _confidence(logprob: float) -> float:
    return _LEAST_CHANCE + (_MOST_CHANCE - _LEAST_CHANCE) * math.exp(logprob)
