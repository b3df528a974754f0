"""The scheduler, driven by a runner that does no arithmetic but remembers what each slot holds."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine.request import Abort
from headrace.scheduling.block_pool import BlockPool
from tests.support.scheduling import VOCAB, Rig

ACTIONS = st.one_of(
    st.tuples(
        st.just("add"),
        st.integers(0, 2),  # which of a few prompts it starts like
        st.integers(1, 120),
        st.integers(1, 50),
        st.integers(1, 3),
        st.booleans(),  # whether it would roll
        st.booleans(),  # whether it scores its prompt
    ),
    st.tuples(st.just("step"), st.integers(1, 20)),
    st.tuples(st.just("cancel"), st.integers(0, 30)),
)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("examples", [500, pytest.param(1500, marks=pytest.mark.slow)])
def test_no_block_is_lost_or_wrongly_shared_and_every_request_ends_once(ahead, examples):
    seen = Counter()

    @settings(max_examples=examples)
    @given(
        st.integers(1, 14),
        st.sampled_from([(0,), (0,), (20,), (0, 7), (0, 33)]),
        st.sampled_from([5, 40, 64, 64, 999]),
        st.integers(1, 6),
        st.sampled_from([1, 3, 16, 17, 64, 500]),
        st.booleans(),
        st.sampled_from([0, 0, 0, 2, 3, 9]),
        st.lists(ACTIONS, min_size=5, max_size=30),
    )
    def run(blocks, windows, length, seqs, budget, caching, states, actions):
        rig, cancelled = (
            Rig(blocks, seqs, budget, caching, windows, length, ahead=ahead, states=states),
            set(),
        )
        limits = rig.input_processor.limits
        for action, *values in actions:
            if action == "add":
                family, tokens, max_tokens, n, rolls, scores = values
                # Families differ in the first token only, which only a chained hash tells apart.
                prompt = [family, *(at % VOCAB for at in range(tokens - 1))]
                fields = {"n": n, "prompt_logprobs": 0 if scores else None}
                if rolls and not states and not limits.why_no_room_to_roll():
                    rig.add(prompt, max_tokens, context_overflow="roll", **fields)
                else:
                    rig.add(prompt[: limits.sequence_tokens - 1], max_tokens, **fields)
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
        assert not any(pool.used for pool in rig.scheduler.kv.pools)
        assert sorted(rig.scheduler._free_rows) == list(range(seqs))
        seen["preemptions"] += bool(rig.scheduler.preemptions)
        seen["hits"] += bool(rig.scheduler.prefix_hit_tokens)
        seen["hits behind a window"] += bool(rig.scheduler.prefix_hit_tokens and any(windows))
        seen["hits on a state"] += bool(rig.scheduler.prefix_hit_tokens and states)
        seen["a state preempted"] += bool(rig.scheduler.preemptions and states)
        seen["rolled"] += bool(rig.rolled)
        seen["rolled beside a preemption"] += bool(rig.rolled and rig.scheduler.preemptions)
        seen["cancels"] += any(isinstance(event, Abort) for event in rig.events)
        assert ahead or not rig.runner.awaited
        seen["awaited tokens, if ahead"] += bool(rig.runner.awaited) == ahead

    run()
    assert min(seen.values()) >= examples // 150, seen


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


def test_a_short_prompt_does_not_wait_for_a_long_one_before_it():
    rig = Rig(budget=32)
    long = rig.add([1] * 900, 1)
    rig.step()
    short = rig.add([2] * 10, 1)
    assert sorted(rig.step()) == [(0, 10), (32, 22)]
    assert long.unfinished and not short.unfinished


def test_short_prompts_cannot_starve_a_long_one():
    rig = Rig(budget=32)
    long = rig.add([1] * 320, 1)
    for number in range(20):
        rig.add([2 + number] * 30, 1)
        rig.step()
    assert not long.unfinished


def test_chunks_shrink_as_attention_grows_but_a_stream_gets_every_step():
    rig = Rig(budget=256, key_cost=1 / (256 * 100))
    rig.add([1] * 5, 99)
    rig.step()
    long, chunks = rig.add([2] * 990, 1), []
    while long.unfinished:
        stream, chunk = rig.step()
        assert stream[1] == 1
        chunks.append(chunk)
    assert all(sum(range(start, start + length)) <= 256 * 100 for start, length in chunks)
    assert chunks[0][1] >= 100 and 16 <= chunks[-2][1] < 30


def test_a_windowed_group_gives_back_what_is_behind_its_window():
    rig = Rig(budget=16, windows=(0, 32))
    rig.add([1] * 600, 50)
    for _ in range(60):
        rig.step()
    everything, windowed = rig.scheduler.kv.pools
    assert everything.used == 39 and windowed.used <= 4


def test_sequences_of_a_request_share_the_prompt_even_with_the_cache_off():
    rig = Rig(caching=False)
    rig.add([1] * 50, 5, n=4)
    assert rig.step() == [(0, 50)]
    assert rig.step() == [(50, 1), (48, 2), (48, 2), (48, 2)]
    assert rig.scheduler.kv.pools[0].used == 3 + 4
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


def test_a_request_that_waits_to_roll_holds_up_no_other():
    rig = Rig(blocks=12, budget=32, length=64)
    endless, second = (rig.add([number], None, context_overflow="roll") for number in (1, 2))
    plain = rig.add([3], 2)
    for _ in range(99):
        rig.step()
    assert not plain.unfinished and list(rig.scheduler.waiting) == [second.unfinished[0].sequence]
    rig.cancel(endless)
    assert rig.step() == [(0, 1)]


def test_a_window_of_one_token_resumes_from_a_hit():
    rig = Rig(length=5, budget=8)
    for _ in range(2):
        request = rig.add([1] * 70, 3, context_overflow="roll")
        rig.drain()
        rig.check_outcome(request, cancelled=False)
    assert rig.scheduler.prefix_hit_tokens == 64


def test_the_pool_evicts_the_least_recently_used_and_only_when_it_must():
    pool = BlockPool(3)
    first, second, unhashed = pool.allocate(3)
    pool.publish(first, b"first")
    pool.publish(second, b"second")
    pool.release([first, second, unhashed])
    pool.share([first])
    pool.release([first])
    assert pool.allocate(2) == [unhashed, second]
    assert (pool.find(b"first"), pool.find(b"second")) == (first, None)
    assert (pool.free, pool.free_after_sharing([first])) == (1, 0)
