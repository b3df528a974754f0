"""The loop that launches a step before it reads the last, on the padded buffers of graphs."""

import random
from collections import Counter, defaultdict

import pytest

from headrace import EngineError, SamplingParams
from headrace.engine.request import Abort
from headrace.execution.runner import Pending
from tests.support.checkpoints import tiny_gemma3, tiny_gemma4, tiny_llama, tiny_qwen3_5
from tests.support.cuda import assert_same_answers, cpu_llm, cuda_llm, graph_replays
from tests.support.engines import assert_idle, random_prompt, stats

pytestmark = pytest.mark.usefixtures("on_fallbacks")
CRAMPED = {"kv_cache_tokens": 160, "max_num_batched_tokens": 30, "max_model_len": 100}
PARAMS = [
    SamplingParams(max_tokens=60, logprobs=0),
    SamplingParams(max_tokens=1),
    SamplingParams(max_tokens=50, temperature=0.7, seed=3, n=2),
    SamplingParams(stop_token_ids=range(100, 130), frequency_penalty=5, prompt_logprobs=1),
    SamplingParams(repetition_penalty=1.3),
    SamplingParams(max_tokens=90, context_overflow="roll"),
]
PROMPTS = [random_prompt(70)[:length] for length in (15, 33, 16, 40, 70, 31)]


def record_calls(llm, monkeypatch):
    calls, runner = [], llm.engine.runner
    launch = runner.launch

    def recorded(plan, guides):
        number, pending = sum(kind == "launch" for kind, _ in calls), launch(plan, guides)
        calls.append(("launch", number))
        return Pending(lambda: calls.append(("read", number)) or pending.result())

    monkeypatch.setattr(runner, "launch", recorded)
    return calls


@pytest.mark.parametrize("write", [tiny_llama, tiny_gemma3])
def test_it_gives_the_plain_loops_tokens_through_stops_and_preemptions(tmp_path, write):
    llm = cuda_llm(write(tmp_path), **CRAMPED)
    expected = cpu_llm(tmp_path, **CRAMPED).generate(PROMPTS, PARAMS)
    assert_same_answers(llm.generate(PROMPTS, PARAMS), expected)
    assert {each.finish_reason for each in expected} == {"stop", "length", "capacity"}
    assert stats(llm).preemptions > 0 and stats(llm).prefix_cache_hit_tokens > 0
    assert graph_replays(llm) > 100
    assert_idle(llm)


@pytest.mark.parametrize("write", [tiny_qwen3_5, pytest.param(tiny_gemma4, marks=pytest.mark.slow)])
def test_so_it_does_with_states_and_with_shared_caches(tmp_path, write):
    llm, work = cuda_llm(write(tmp_path), **CRAMPED), (PROMPTS[:5], PARAMS[:5])
    assert_same_answers(llm.generate(*work), cpu_llm(tmp_path, **CRAMPED).generate(*work))
    assert stats(llm).preemptions > 0 and stats(llm).prefix_cache_hit_tokens > 0
    assert graph_replays(llm) > 50
    assert_idle(llm)


def test_blocks_that_filled_a_step_ahead_are_found_by_their_real_tokens(tiny):
    llm, params = cuda_llm(tiny), SamplingParams(max_tokens=40, logprobs=0)
    longer = PROMPTS[0] + llm.generate([PROMPTS[0]], params)[0].token_ids
    assert_same_answers(llm.generate([longer], params), cpu_llm(tiny).generate([longer], params))
    assert stats(llm).prefix_cache_hit_tokens == 48


def test_a_step_is_launched_before_the_last_is_read_and_none_is_wasted(tiny, monkeypatch):
    llm = cuda_llm(tiny)
    calls = record_calls(llm, monkeypatch)
    llm.generate([[5, 6]], SamplingParams(max_tokens=3))
    assert " ".join(f"{kind}{number}" for kind, number in calls) == (
        "launch0 launch1 read0 launch2 read1 read2"
    )


def test_cancels_harm_no_other_request(tiny):
    llm, rng = cuda_llm(tiny, **CRAMPED), random.Random(0)
    engine, params = llm.engine, SamplingParams(max_tokens=30)
    expected = [each.token_ids for each in cpu_llm(tiny).generate(PROMPTS[:4], params)]
    outputs, cancelled = defaultdict(list), Counter()
    for step in range(400):
        while step < 300 and len(engine.requests) < 6:
            engine.add(llm.input_processor.prepare(rng.choice(PROMPTS[:4]), params))
        for event in engine.step() if engine.requests else ():
            outputs[event.request].append(event.sample.token_id)
        for request in list(engine.requests.values()):
            if rng.random() < 0.03:
                cancelled[request.unfinished[0].sequence.tokens[-1] < 0] += 1
                engine.abort(Abort(request, "cancelled", ""))
    assert min(cancelled[True], cancelled[False]) > 10  # with a token on its way, and without
    for request, token_ids in outputs.items():
        assert token_ids == expected[PROMPTS.index(request.prompt.tolist())][: len(token_ids)]
    assert sum(len(token_ids) == 30 for token_ids in outputs.values()) > 5
    assert_idle(llm)


def test_a_sequence_with_no_token_left_fails_alone(tiny):
    llm, plain = cuda_llm(tiny), SamplingParams(max_tokens=5)
    banning = SamplingParams(logit_bias=dict.fromkeys(range(333), float("-inf")), logprobs=1)
    requests, events = (
        [llm.input_processor.prepare([7], params) for params in (banning, plain)],
        [],
    )
    for request in requests:
        llm.engine.add(request)
    while llm.engine.requests:
        events += llm.engine.step()
    failure, *tokens = events
    assert failure.request is requests[0] and "no token could be chosen" in failure.message
    assert [e.sample.token_id for e in tokens] == cpu_llm(tiny).generate([7], plain)[0].token_ids


@pytest.mark.parametrize("when", ["launch", "read"])
def test_a_step_that_fails_leaves_no_block_to_be_hit(tiny, monkeypatch, when):
    llm, params = cuda_llm(tiny, max_num_batched_tokens=20), SamplingParams(max_tokens=3)

    def fail(*_):
        monkeypatch.undo()
        raise RuntimeError("the device is lost")

    broken = fail if when == "launch" else lambda *_: Pending(fail)
    monkeypatch.setattr(llm.engine.runner, "launch", broken)
    with pytest.raises(EngineError, match="failed in a step: the device is lost"):
        llm.generate([PROMPTS[3]], params)
    assert_same_answers(
        llm.generate([PROMPTS[3]], params), cpu_llm(tiny).generate([PROMPTS[3]], params)
    )
    assert stats(llm).prefix_cache_hit_tokens == 0
    assert_idle(llm)
