"""An engine whose runner does no arithmetic, but remembers what each slot of the cache holds."""

from collections import Counter, namedtuple
from itertools import islice

from headrace import SamplingParams
from headrace.cache_spec import StateSpec
from headrace.engine.core import Engine
from headrace.engine.defaults import GenerationDefaults
from headrace.engine.input_processor import InputProcessor
from headrace.engine.limits import Limits
from headrace.engine.request import Abort, Token
from headrace.execution.runner import Pending
from headrace.models.shape import ModelShape
from headrace.options import EngineOptions
from headrace.scheduling.cache_layout import CacheGroup, CacheLayout
from headrace.scheduling.kv_manager import KvManager
from headrace.scheduling.scheduler import Scheduler
from headrace.step import BLOCK_TOKENS, Sample, StepResult, table_entry

VOCAB = 50


def fingerprint(tokens):
    """Like a real key, it depends on every token up to its own."""
    return hash(tuple(tokens))


Chunk = namedtuple("Chunk", "row start token_ids samples scores")


def chunks_of(plan):
    assert len(plan.token_ids) == sum(plan.lengths)
    ids, columns = iter(plan.token_ids), (plan.rows, plan.starts, plan.lengths, plan.samples)
    return [
        Chunk(row, start, list(islice(ids, length)), samples, plan.scores.get(row))
        for row, start, length, samples in zip(*columns, strict=True)
    ]


class FakeRunner:
    """Reads what a chunk would attend to through its block tables, and checks whose it is."""

    def __init__(self, table_width, recurrent):
        self.width, self.recurrent = table_width, recurrent
        # By block: its index in a sequence, and the fingerprints from before each token and after.
        self.states = {}
        self.slots, self.tables, self.arrivals, self.tokens, self.plans = {}, {}, {}, {}, []
        self.latest, self.awaited = [], 0

    def launch(self, plan, guides):
        self.plans.append(plan)
        for arrival in plan.arrivals:
            self.arrivals[arrival.row], self.tokens[arrival.row] = arrival, list(arrival.prompt)
        for group, row, index, block in plan.new_blocks:
            self.tables[group, row, table_entry(index, self.width)] = block
        chunks = chunks_of(plan)
        writes = [write for chunk in chunks for write in self.writes(chunk)]
        assert len(writes) == len(dict(writes)), "two sequences wrote one slot"
        self.slots.update(writes)
        moved = [block for chunk in chunks for block in self.move_state(chunk)]
        assert len(moved) == len(set(moved)), "two sequences wrote one state"
        result = StepResult()
        for chunk in chunks:
            self.check_reads(chunk)
            tokens, index = self.tokens[chunk.row], self.arrivals[chunk.row].sampling.index
            if chunk.scores:
                result.scores[chunk.row] = [Sample(token) for token in chunk.scores]
            if chunk.samples:
                end = chunk.start + len(chunk.token_ids)
                # Preempted while its very last token was unread, a sequence samples that again.
                if end == len(tokens) - 1 and chunk.row in self.plans[-2].sampling_rows():
                    tokens.pop()
                assert end == len(tokens)
                tokens.append((fingerprint(tokens) + index) % VOCAB)
                result.samples[chunk.row] = Sample(tokens[-1])
        self.latest = [sample.token_id for sample in result.samples.values()]
        return Pending(lambda: result)

    def writes(self, chunk):
        positions = range(chunk.start, chunk.start + len(chunk.token_ids))
        token_ids = [token if token >= 0 else self.latest[-1 - token] for token in chunk.token_ids]
        self.awaited += chunk.token_ids[-1] < 0
        assert token_ids == self.tokens[chunk.row][positions.start : positions.stop]
        for group in range(len(self.arrivals[chunk.row].retentions) - self.recurrent):
            yield from (self.slot_and_key(group, chunk.row, at) for at in positions)

    def move_state(self, chunk):
        """As the kernel does, in the last group. Gives the blocks that it wrote."""
        group, tokens, written = (
            len(self.arrivals[chunk.row].retentions) - 1,
            self.tokens[chunk.row],
            set(),
        )
        for at in range(chunk.start, chunk.start + len(chunk.token_ids) * self.recurrent):
            (_, block, slot), key = self.slot_and_key(group, chunk.row, at)
            if slot == 0:
                before = fingerprint([])
                if at:
                    index, keys = self.states[self.slot_and_key(group, chunk.row, at - 1)[0][1]]
                    before = keys[at - index * BLOCK_TOKENS]
                self.states[block] = at // BLOCK_TOKENS, [before]
            keys = self.states[block][1]
            assert keys[slot] == fingerprint(tokens[:at]), "a state is another sequence's"
            keys[slot + 1 :] = [key]
            written.add(block)
        return written

    def check_reads(self, chunk):
        end = chunk.start + len(chunk.token_ids)
        for group, keep in enumerate(
            self.arrivals[chunk.row].retentions[: -1 if self.recurrent else None]
        ):
            first = keep.first_in_window(chunk.start)
            for at in (*range(min(keep.sinks, first)), *range(first, end)):
                slot, key = self.slot_and_key(group, chunk.row, at)
                assert self.slots[slot] == key, "a slot holds another sequence's token"

    def slot_and_key(self, group, row, position):
        block = self.tables[group, row, table_entry(position // BLOCK_TOKENS, self.width)]
        return (group, block, position % BLOCK_TOKENS), fingerprint(
            self.tokens[row][: position + 1]
        )


class Rig:
    def __init__(
        self,
        blocks=100,
        seqs=8,
        budget=1000,
        caching=True,
        windows=(0,),
        length=999,
        key_cost=0,
        ahead=False,
        states=0,
    ):
        self.seqs, self.budget = seqs, budget
        groups = tuple(CacheGroup(window, blocks, key_cost) for window in windows)
        groups += (CacheGroup(StateSpec.window, states, snapshots=4),) * bool(states)
        layout = CacheLayout(groups, length, budget)
        self.scheduler = Scheduler(KvManager(layout), seqs)
        self.runner = FakeRunner(layout.table_width, bool(states))
        self.engine = Engine(self.scheduler, self.runner, runs_ahead=ahead)
        self.input_processor = InputProcessor(
            ModelShape(vocab_size=VOCAB, caches=(), key_work=(), token_work=0, lengths=(999, 999)),
            Limits(layout, 999),
            GenerationDefaults(),
            None,
            EngineOptions(enable_prefix_caching=caching),
            None,
        )
        self.requests, self.events, self.rolled = [], [], set()

    def add(self, prompt, max_tokens, **fields):
        request = self.input_processor.prepare(
            prompt, SamplingParams(max_tokens=max_tokens, **fields)
        )
        self.requests.append(request)
        self.engine.add(request)
        return request

    def cancel(self, request):
        self.events += self.engine.abort(Abort(request, "cancelled", ""))
        self.check_blocks()

    def step(self):
        """Returns the step's (start, length) pairs."""
        events = self.engine.step()
        assert not any(isinstance(event, Abort) for event in events), events[0].message
        self.events += events
        chunks = chunks_of(self.runner.plans[-1])
        assert 0 < sum(len(chunk.token_ids) for chunk in chunks) <= self.budget
        assert len(chunks) == len({chunk.row for chunk in chunks}) <= self.seqs
        self.rolled.update(filter(self.scheduler.kv.has_rolled, self.scheduler.running))
        assert self.rolled.isdisjoint(self.scheduler.waiting), "a rolled sequence was preempted"
        self.check_blocks()
        return [(chunk.start, len(chunk.token_ids)) for chunk in chunks]

    def drain(self):
        for _ in range(20000):
            if not self.engine.requests:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def check_blocks(self):
        for group, pool in enumerate(self.scheduler.kv.pools):
            holdings = [sequence.holdings[group] for sequence in self.scheduler.running]
            held = Counter(block for holding in holdings for block in holding.blocks.values())
            assert held == {block: count for block, count in enumerate(pool._references) if count}
            assert pool.used == len(held)
            assert all(block < pool.size for block in held)
        assert not any(sequence.holdings for sequence in self.scheduler.waiting)

    def check_outcome(self, request, cancelled):
        events = [event for event in self.events if event.request is request]
        endings = [e for e in events if isinstance(e, Abort) or e.ends_request]
        assert endings == [events[-1]]
        aborted, params = isinstance(events[-1], Abort), request.params
        assert not aborted or (cancelled and events[-1].reason == "cancelled")
        room = self.input_processor.limits.sequence_tokens - len(request.prompt)
        if params.context_overflow == "roll":
            room = params.max_tokens
        for index in range(params.n):
            tokens = list(request.prompt)
            mine = [e for e in events if isinstance(e, Token) and e.index == index]
            for event in mine:
                assert event.sample.token_id == (fingerprint(tokens) + index) % VOCAB
                tokens.append(event.sample.token_id)
            if not aborted:
                assert len(mine) == min(params.max_tokens, room)
                reason = "length" if params.max_tokens <= room else "capacity"
                assert [e.finish.reason for e in mine if e.finish] == [reason]
        if not aborted and params.prompt_logprobs is not None:
            assert [score.token_id for score in request.prompt_scores] == list(request.prompt[1:])
