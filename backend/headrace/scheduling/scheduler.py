"""Plans each step: running sequences first, then as many waiting ones as fit.

It cannot deadlock or starve anyone, provided that each sequence alone fits the pool. The oldest
running sequence is never preempted, so it always ends; and nobody passes a waiting sequence that
lacks only blocks.
"""

from headrace.scheduling.kv_manager import KvManager
from headrace.scheduling.policies import StepBudget, WaitingQueue
from headrace.scheduling.sequence import Sequence
from headrace.step import Arrival, Chunk, Sample, StepPlan, StepResult


class Scheduler:
    def __init__(self, kv: KvManager, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.kv = kv
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self._step_tokens = max_num_batched_tokens
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._by_row: dict[int, Sequence] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence in any state. No launched step may still be using it."""
        if sequence.blocks:
            self.running.remove(sequence)
            self.kv.release(sequence)
        self.waiting.discard(sequence)
        if sequence.row is not None:
            del self._by_row[sequence.row]
            self._free_rows.append(sequence.row)
            sequence.row = None

    def schedule(self) -> StepPlan:
        plan, budget = StepPlan(), StepBudget(self._step_tokens)
        # Preemption shortens the list from its end while we walk it.
        for sequence in self.running:
            if not budget.spent and self._make_room(sequence):
                plan.chunks.append(self._next_chunk(sequence, budget))
        for sequence in self._admit(plan, budget):
            self.waiting.discard(sequence)
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[tuple[Sequence, Sample | None]]:
        """Records a finished step, and returns the sequences that sampled in it.

        The caller must remove any whose sample is None.
        """
        sampled = []
        for chunk in plan.chunks:
            sequence = self._by_row[chunk.row]
            self.kv.advance(sequence, len(chunk.token_ids))
            if chunk.samples:
                sample = result[chunk.row]
                if sample is not None:
                    sequence.tokens.append(sample.token_id)
                sampled.append((sequence, sample))
        return sampled

    def planned(self, plan: StepPlan) -> list[Sequence]:
        return [self._by_row[chunk.row] for chunk in plan.chunks]

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts the youngest until the sequence has its blocks, or has itself been preempted."""
        while not self.kv.grow(sequence):
            youngest = self.running.pop()
            self.kv.release(youngest)
            self.waiting.put_back(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, plan: StepPlan, budget: StepBudget) -> list[Sequence]:
        admitted = []
        reserved_rows = 0
        for sequence in self.waiting:
            is_new = sequence.row is None
            if budget.spent or (is_new and len(self._free_rows) <= reserved_rows):
                break
            # Sequences with one prompt let the first compute it, and then share its blocks.
            if is_new and self.kv.about_to_hit(sequence, self.running):
                reserved_rows += 1
                continue
            if not self.kv.admit(sequence):
                break
            if is_new:
                sequence.row = self._free_rows.pop()
                self._by_row[sequence.row] = sequence
                self.prefix_hit_tokens += sequence.computed
                plan.arrivals.append(Arrival(sequence.row, sequence.tokens[:], sequence.sampling))
            self.running.append(sequence)
            admitted.append(sequence)
            plan.chunks.append(self._next_chunk(sequence, budget))
        return admitted

    def _next_chunk(self, sequence: Sequence, budget: StepBudget) -> Chunk:
        assert sequence.row is not None
        start, known = sequence.computed, sequence.blocks_sent
        end = start + budget.take(sequence)
        sequence.blocks_sent = len(sequence.blocks)
        samples = end == len(sequence.tokens)
        tokens = sequence.tokens[start:end]
        return Chunk(sequence.row, start, tokens, known, sequence.blocks[known:], samples)
