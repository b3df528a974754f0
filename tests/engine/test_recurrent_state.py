"""Snapshots of a recurrent state: what they save, what they hold, and that they change no bit."""

import pytest

from headrace import (
    LLM,
    InvalidOptionError,
    InvalidRequestError,
    RaggedEngine,
    SamplingParams,
    SchedulingResult,
)
from headrace.engine.startup import sizing
from tests.support.checkpoints import tiny_qwen3_5
from tests.support.engines import assert_idle, random_prompt, stats

END = 5
PARAMS = SamplingParams(max_tokens=40, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return tiny_qwen3_5(folder, eos_token_id=END, max_position_embeddings=4096)


@pytest.fixture
def ask(hybrid):
    """Gives the tokens that were cached, and the answer, which must be the one from no cache."""
    llm, plain = LLM(hybrid, max_num_batched_tokens=100), LLM(hybrid, enable_prefix_caching=False)

    def ask(prompt):
        before, [result] = stats(llm).prefix_cache_hit_tokens, llm.generate([prompt], PARAMS)
        assert [result] == plain.generate([prompt], PARAMS)
        return stats(llm).prefix_cache_hit_tokens - before, result.token_ids

    yield ask
    assert_idle(llm)


def test_a_second_turn_goes_on_from_the_answer_or_from_before_a_dropped_thought(ask):
    history = [*random_prompt(70), END, *random_prompt(88), END]
    prompt = history + random_prompt(20)
    _, answer = ask(prompt)
    assert ask([*prompt, *answer, END, *random_prompt(30)])[0] == 208  # of 220
    assert ask([*history, *answer[20:], END, *random_prompt(30)])[0] == 144  # of 160


def test_a_second_conversation_goes_on_from_the_system_prompt(ask):
    system = [END, *random_prompt(100), END]
    assert [ask([*system, *random_prompt(90, seed), END])[0] for seed in range(2)] == [0, 96]


def test_prompts_that_part_anywhere_repeat_little_and_a_third_nothing(ask):
    document = random_prompt(1500)
    assert [ask(document + random_prompt(100, seed))[0] for seed in range(3)] == [0, 1344, 1488]


def test_sequences_of_a_request_wait_for_a_snapshot_at_a_chunks_end(hybrid):
    llm = LLM(hybrid, max_num_batched_tokens=32)
    llm.generate([random_prompt(70)], SamplingParams(n=3, max_tokens=1))
    assert stats(llm).prefix_cache_hit_tokens == 2 * 64


def test_a_sequence_holds_one_state_and_briefly_a_snapshot(hybrid):
    llm = LLM(hybrid, max_num_seqs=1, max_num_batched_tokens=64)
    pool, held = llm.engine.scheduler.kv.pools[1], []
    llm.engine.add(llm.input_processor.prepare(random_prompt(900), SamplingParams(max_tokens=99)))
    while llm.engine.requests:
        llm.engine.step()
        held.append(pool.used)
    assert max(held) == 2 and set(held[-70:-1]) == {1}


def test_snapshots_take_memory_in_proportion_to_the_kv_cache(hybrid):
    llm = LLM(hybrid, kv_cache_tokens=2048)
    for seed in range(30):
        llm.generate([random_prompt(40, seed)], PARAMS)
    pool = llm.engine.scheduler.kv.pools[1]
    assert pool.size == 128 + 20 and 20 <= len(pool._references) <= 22


def test_sequences_take_turns_where_states_are_scarce(hybrid, monkeypatch):
    prompts = [random_prompt(50)[:shared] + random_prompt(9) for shared in (50, 50, 20, 0, 40)]
    expected = LLM(hybrid).generate(prompts, PARAMS)
    monkeypatch.setattr(sizing, "state_blocks", lambda *_: 2)
    llm = LLM(hybrid)
    assert llm.generate(prompts, PARAMS) == expected
    assert stats(llm).prefix_cache_hit_tokens > 0 and stats(llm).preemptions == 0
    assert_idle(llm)


def test_rolling_is_refused_by_name(hybrid):
    with pytest.raises(InvalidOptionError, match=r"context_overflow is 'roll'.*recurrent layers"):
        LLM(hybrid, context_overflow="roll")
    with pytest.raises(InvalidRequestError, match="recurrent layers"):
        LLM(hybrid).generate([[10]], SamplingParams(context_overflow="roll"))


def test_the_ragged_engine_counts_a_state_once_for_each_sequence(hybrid, monkeypatch):
    monkeypatch.setattr(sizing, "state_blocks", lambda *_: 2)
    engine = RaggedEngine(hybrid, kv_cache_tokens=320)
    assert [each[:4] for each in engine.cache_groups] == [
        ("paged", 1, 0, 20),
        ("recurrent", 2, 0, 2),
    ]
    engine.put([0, 1], [random_prompt(100), [10]])
    assert engine.free_blocks == [12, 0]
    assert engine.query(2, 1, 9) == (0, 0)
    assert engine.can_schedule([2], [1]) is SchedulingResult.KVCacheLimitExceeded
    assert engine.query(0, 60, 9) == (60, 3)
    engine.put([0], [random_prompt(60)])
    engine.flush(1)
    assert engine.free_blocks == [10, 1]
