"""The scheduler, driven by a runner that does no arithmetic but remembers what each slot holds."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import SamplingParams
from headrace.engine.core import Engine
from headrace.engine.defaults import GenerationDefaults
from headrace.engine.intake import Intake
from headrace.engine.limits import Limits
from headrace.engine.request import Abort, Token
from headrace.scheduling.block_pool import BlockPool
from headrace.scheduling.kv_manager import KvManager
from headrace.scheduling.scheduler import Scheduler
from headrace.step import BLOCK_TOKENS, Sample

VOCAB = 50


def fingerprint(tokens):
    """Like a real key, it depends on every token up to its own."""
    value = 0
    for token in tokens:
        value = hash((value, token))
    return value


class FakeRunner:
    """Reads a sequence's history through its block table, so a wrong block changes its tokens."""

    def __init__(self):
        self.slots, self.tables, self.indices, self.plans = {}, {}, {}, []

    def launch(self, plan):
        self.plans.append(plan)
        return self

    def result(self):
        plan, result, written = self.plans[-1], {}, []
        for arrival in plan.arrivals:
            self.indices[arrival.row] = arrival.sampling.index
        for chunk in plan.chunks:
            table = self.tables.get(chunk.row, [])[: chunk.first_new_block] + chunk.new_blocks
            self.tables[chunk.row] = table
            end = chunk.start + len(chunk.token_ids)
            slots = [(table[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in range(end)]
            value = 0
            for slot in slots[: chunk.start]:
                token, stored = self.slots[slot]
                value = hash((value, token))
                assert stored == value, "a slot holds another sequence's token"
            for slot, token in zip(slots[chunk.start :], chunk.token_ids, strict=True):
                value = hash((value, token))
                self.slots[slot] = token, value
                written.append(slot)
            if chunk.samples:
                result[chunk.row] = Sample((value + self.indices[chunk.row]) % VOCAB)
        assert len(written) == len(set(written)), "two sequences wrote one slot"
        return result


class Rig:
    def __init__(self, blocks=100, seqs=8, budget=1000, caching=True):
        self.seqs, self.budget = seqs, budget
        self.scheduler = Scheduler(KvManager(blocks), seqs, budget)
        self.runner = FakeRunner()
        self.engine = Engine(self.scheduler, self.runner)
        self.intake = Intake(VOCAB, Limits(999, 999, blocks), GenerationDefaults(), None, caching)
        self.requests, self.events = [], []

    def add(self, prompt, max_tokens, n=1):
        request = self.intake.prepare(prompt, SamplingParams(max_tokens=max_tokens, n=n))
        self.requests.append(request)
        self.engine.add(request)
        return request

    def cancel(self, request):
        self.events += self.engine.abort(Abort(request, "cancelled", ""))
        self.check_blocks()

    def step(self):
        """Returns the step's (start, length) pairs."""
        self.events += self.engine.step()
        chunks = self.runner.plans[-1].chunks
        assert 0 < sum(len(chunk.token_ids) for chunk in chunks) <= self.budget
        assert len(chunks) == len({chunk.row for chunk in chunks}) <= self.seqs
        self.check_blocks()
        return [(chunk.start, len(chunk.token_ids)) for chunk in chunks]

    def drain(self):
        for _ in range(20000):
            if not self.engine.requests:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def check_blocks(self):
        pool = self.scheduler.kv.pool
        held = Counter(block for each in self.scheduler.running for block in each.blocks)
        assert held == {block: count for block, count in enumerate(pool._references) if count}
        assert pool.used == len(held)
        assert all(block < pool.size for block in held)
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)

    def check_outcome(self, request, cancelled):
        events = [event for event in self.events if event.request is request]
        endings = [e for e in events if isinstance(e, Abort) or e.ends_request]
        assert endings == [events[-1]]
        aborted = isinstance(events[-1], Abort)
        assert not aborted or (cancelled and events[-1].reason == "cancelled")
        room = self.intake.limits.sequence_tokens - len(request.prompt)
        for index in range(request.params.n):
            tokens = list(request.prompt)
            mine = [e for e in events if isinstance(e, Token) and e.index == index]
            for event in mine:
                assert event.sample.token_id == (fingerprint(tokens) + index) % VOCAB
                tokens.append(event.sample.token_id)
            if not aborted:
                assert len(mine) == min(request.params.max_tokens, room)
                reason = "length" if request.params.max_tokens <= room else "capacity"
                assert [e.finish.reason for e in mine if e.finish] == [reason]


ACTIONS = st.one_of(
    st.tuples(
        st.just("add"),
        st.integers(0, 2),  # which of a few prompts it starts like
        st.integers(1, 70),
        st.integers(1, 50),
        st.integers(1, 3),
    ),
    st.tuples(st.just("step"), st.integers(1, 20)),
    st.tuples(st.just("cancel"), st.integers(0, 30)),
)


def test_no_block_is_lost_or_wrongly_shared_and_every_request_ends_once():
    seen = Counter()

    @settings(max_examples=400)
    @given(
        st.integers(1, 14),
        st.integers(1, 6),
        st.sampled_from([1, 3, 16, 17, 64, 500]),
        st.booleans(),
        st.lists(ACTIONS, min_size=5, max_size=30),
    )
    def run(blocks, seqs, budget, caching, actions):
        rig, cancelled = Rig(blocks, seqs, budget, caching), set()
        for action, *values in actions:
            if action == "add":
                family, length, max_tokens, n = values
                # Families differ in the first token only, which only a chained hash tells apart.
                prompt = [family, *(at % VOCAB for at in range(length - 1))]
                rig.add(prompt[: blocks * BLOCK_TOKENS - 1], max_tokens, n)
            elif action == "cancel" and rig.requests:
                request = rig.requests[values[0] % len(rig.requests)]
                cancelled.add(request)
                rig.cancel(request)
            elif action == "step":
                for _ in range(values[0]):
                    if rig.engine.requests:
                        rig.step()
        rig.drain()
        for request in rig.requests:
            rig.check_outcome(request, request in cancelled)
        assert rig.scheduler.kv.pool.used == 0
        assert sorted(rig.scheduler._free_rows) == list(range(seqs))
        seen["preemptions"] += bool(rig.scheduler.preemptions)
        seen["hits"] += bool(rig.scheduler.prefix_hit_tokens)
        seen["cancels"] += any(isinstance(event, Abort) for event in rig.events)

    run()
    assert min(seen.values()) >= 20, seen


def test_a_long_prompt_is_cut_to_fit_beside_a_running_decode():
    rig = Rig(budget=32)
    rig.add([1] * 5, 10)
    assert rig.step() == [(0, 5)]
    rig.add([2] * 70, 10)
    assert [rig.step() for _ in range(4)] == [
        [(5, 1), (0, 31)],
        [(6, 1), (31, 31)],
        [(7, 1), (62, 8)],
        [(8, 1), (70, 1)],
    ]


def test_sequences_of_a_request_share_the_prompt_even_with_the_cache_off():
    rig = Rig(caching=False)
    rig.add([1] * 50, 5, n=4)
    assert rig.step() == [(0, 50)]
    assert rig.step() == [(50, 1), (48, 2), (48, 2), (48, 2)]
    assert rig.scheduler.kv.pool.used == 3 + 4
    rig.add([1] * 50, 5)
    assert rig.step()[-1] == (0, 50)


def test_waiting_for_a_shared_prompt_holds_nobody_else_up():
    rig = Rig()
    rig.add([1] * 40, 5, n=2)
    rig.add([2] * 7, 5)
    assert rig.step() == [(0, 40), (0, 7)]


def test_small_requests_do_not_starve_a_large_one():
    rig = Rig(blocks=4)
    rig.add([1] * 5, 8)
    rig.step()
    large = rig.add([2] * 60, 2)
    for number in range(12):
        rig.add([3, number], 8)
        rig.step()
    assert not large.unfinished


def test_the_pool_evicts_the_least_recently_used_and_only_when_it_must():
    pool = BlockPool(3)
    first, second, unhashed = pool.acquire([], 3)
    pool.publish(first, b"first")
    pool.publish(second, b"second")
    pool.release([first, second, unhashed])
    pool.release(pool.acquire([pool.find(b"first")], 0))
    assert pool.acquire([], 2) == [unhashed, second]
    assert (pool.find(b"first"), pool.find(b"second")) == (first, None)
    assert pool.acquire([first], 1) is None
    assert pool.used == 2
