"""Plans each step: room for the running sequences, then newcomers, then shares of the budget.

It cannot deadlock or starve anyone, provided that each sequence alone fits the pools. Sequences
that have rolled have their room reserved, and apart from them the oldest is never preempted, so
someone always advances; and nobody passes a sequence whose turn it is and that lacks only blocks.
"""

from collections.abc import Callable

from headrace.scheduling.budget import StepBudget
from headrace.scheduling.cache_layout import CacheLayout
from headrace.scheduling.kv_manager import KvManager
from headrace.scheduling.prefix_index import about_to_hit
from headrace.scheduling.sequence import Sequence, plan_chunks
from headrace.scheduling.waiting import WaitingQueue
from headrace.step import AWAITED, Arrival, StepPlan


class Scheduler:
    def __init__(
        self,
        kv: KvManager,
        max_num_seqs: int,
        budget: Callable[[CacheLayout], StepBudget] = StepBudget,
    ) -> None:
        self.kv = kv
        self.max_num_seqs = max_num_seqs
        self._budget = budget
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._free_rows = list(reversed(range(max_num_seqs)))
        self.by_row: dict[int, Sequence] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence in any state.

        A launched step may still use its blocks and its row: their next user runs after that.
        """
        if sequence.holdings:
            self.running.remove(sequence)
            self.kv.release(sequence)
        self.waiting.discard(sequence)
        if sequence.row is not None:
            del self.by_row[sequence.row]
            self._free_rows.append(sequence.row)
            sequence.row = None

    def schedule(self) -> StepPlan:
        for sequence in [each for each in self.running if len(each.tokens) > each.room]:
            self._make_room(sequence)
        arrivals = self._admit()
        shares = self._budget(self.kv.layout).share_out(self.running)
        return plan_chunks(shares, arrivals)

    def commit(self, plan: StepPlan) -> None:
        """Counts a launched step as computed. The samples of the one before must be received."""
        self.kv.advance(zip(map(self.by_row.get, plan.rows), plan.lengths, strict=True))
        for row, scores in plan.scores.items():
            if sequence := self.by_row.get(row):
                sequence.unscored = sequence.unscored[len(scores) :]

    def await_samples(self, plan: StepPlan) -> None:
        """Lets the next step be planned before the samples of this committed one are known."""
        for sequence, awaited in zip(
            map(self.by_row.get, plan.sampling_rows()), AWAITED, strict=False
        ):
            if sequence and len(sequence.tokens) + 1 != sequence.limit:
                sequence.tokens.append(awaited)

    def confirm_draft(self, sequence: Sequence) -> None:
        """The sequence's last token was also a draft of the step just committed, so is computed."""
        self.kv.advance([(sequence, 1)])

    def _make_room(self, sequence: Sequence) -> None:
        """Preempts the youngest until the sequence has its blocks, or has itself been preempted."""
        while sequence.holdings and not self.kv.grow(sequence):
            youngest = next(each for each in reversed(self.running) if not self.kv.has_rolled(each))
            self.running.remove(youngest)
            self.kv.release(youngest)
            self.waiting.put_back(youngest)
            self.preemptions += 1

    def _admit(self) -> list[Arrival]:
        arrivals, already_running, reserved_rows = [], len(self.running), 0
        for sequence in self.waiting:
            is_new = sequence.row is None
            if is_new and len(self._free_rows) <= reserved_rows:
                break
            # Those that hold the reservations may never end, so others do not wait behind this.
            if not self.kv.can_reserve(sequence):
                continue
            # Sequences with one prompt let the first compute it, and then share its blocks.
            if is_new and about_to_hit(sequence, self.running, self.kv.lag):
                reserved_rows += 1
                continue
            if not self.kv.admit(sequence):
                break
            self.running.append(sequence)
            if is_new:
                sequence.row = row = self._free_rows.pop()
                self.by_row[row] = sequence
                sequence.cached = sequence.computed
                self.prefix_hit_tokens += sequence.cached
                arrivals.append(sequence.arrival())
        for sequence in self.running[already_running:]:
            self.waiting.admit(sequence)
        return arrivals
