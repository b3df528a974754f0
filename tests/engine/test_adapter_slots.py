"""More adapters than slots: who waits, for how long, and that steps go on meanwhile."""

import shutil
import threading

import pytest

from headrace import LLM, EngineError, SamplingParams
from headrace.engine.adapters.gate import MOST_PASSES
from headrace.engine.adapters.registry import Adapter
from headrace.engine.request import Abort
from tests.support.checkpoints import edit_json
from tests.support.engines import assert_idle, random_prompt, stats
from tests.support.lora import random_adapter

PROMPT = random_prompt(9)


@pytest.fixture(scope="module")
def hundred(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("hundred")
    first = random_adapter(tiny, root / "first", target_modules=["v_proj"])
    for number in range(100):
        folder = shutil.copytree(first, root / str(number))
        edit_json(folder / "adapter_config.json", lora_alpha=1 + number)
    return {str(number): root / str(number) for number in range(100)}


def params(name, tokens=4):
    return SamplingParams(max_tokens=tokens, logprobs=0, lora_name=name)


def add(llm, name, tokens=4):
    llm.engine.add(request := llm.input_processor.prepare(PROMPT, params(name, tokens)))
    return request


def test_a_hundred_take_turns_in_three_slots(tiny, hundred):
    llm, asked = LLM(tiny, lora_modules=hundred, max_loras=3), list(map(params, [*hundred] * 2))
    step, most = llm.engine.step, set()

    def watched():
        events = step()
        most.add(len({event.request.adapter for event in events}))
        return events

    llm.engine.step = watched
    results = llm.generate([PROMPT] * 200, asked)
    assert max(most) <= 3 and stats(llm).lora_loads == 100
    assert len({result.outputs[0].cumulative_logprob for result in results}) == 100
    assert results == LLM(tiny, lora_modules=hundred, max_loras=100).generate([PROMPT] * 200, asked)
    assert_idle(llm)


@pytest.mark.parametrize("has_endless", [False, True])
def test_busy_adapters_do_not_keep_another_waiting(tiny, hundred, has_endless):
    """Each step brings a new request for those in the slots, so they would never be empty."""
    llm = LLM(tiny, lora_modules=hundred, max_loras=2)
    llm.generate([PROMPT] * 2, [params("0"), params("1")])
    first, _ = add(llm, "0", 500 if has_endless else 4), add(llm, "1")
    llm.engine.step()
    late, steps = add(llm, "2"), 0
    while late.key in llm.engine.requests:
        if len(llm.engine.requests) < 30:
            add(llm, "0"), add(llm, "1")
        llm.engine.step()
        for slot in llm.engine.gate._slots:  # so that steps are counted, and not a disk's time
            _ = slot.reading and slot.reading.result()
        steps += 1
    assert steps < 15 + MOST_PASSES * has_endless
    assert (first.key in llm.engine.requests) == has_endless


def test_steps_go_on_while_an_adapter_is_read(tiny, hundred, monkeypatch):
    llm, may_read, read = LLM(tiny, lora_modules=hundred), threading.Event(), Adapter.read
    llm.generate([PROMPT], params("0"))
    monkeypatch.setattr(Adapter, "read", lambda self: may_read.wait(60) and read(self))
    slow, cancelled, *others = [add(llm, name) for name in ("1", "1", "0", "")]
    try:
        events = [event for _ in range(6) for event in llm.engine.step()]
        assert {event.request for event in events if event.ends_request} == set(others)
        assert stats(llm).requests_waiting == 2
        assert llm.engine.abort(Abort(cancelled, "cancelled", ""))
    finally:
        may_read.set()
    while llm.engine.requests:
        events = llm.engine.step()
    assert [event.request for event in events] == [slow]
    assert_idle(llm)


def test_files_that_have_changed_fail_only_their_own_requests(tiny, hundred, tmp_path):
    folder = shutil.copytree(hundred["0"], tmp_path / "adapter")
    llm = LLM(tiny, lora_modules={"changed": folder, "kept": hundred["1"]}, max_loras=1)
    edit_json(folder / "adapter_config.json", lora_alpha=9)
    changed, kept, ends = add(llm, "changed"), add(llm, "kept"), {}
    while llm.engine.requests:
        ends |= {event.request: event for event in llm.engine.step()}
    assert "its files have changed since it was loaded" in ends[changed].message
    assert ends[kept].finish.reason == "length"
    shutil.rmtree(folder)
    with pytest.raises(EngineError, match="the adapter 'changed' cannot be used"):
        llm.generate([PROMPT], params("changed"))
    assert_idle(llm)
