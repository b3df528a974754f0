"""Thoughts on chat completions and on Triton's routes, and the other fields that agents send."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from headrace import LLM, SamplingParams, StructuredOutputsParams
from headrace.scheduling.costs import StepCosts
from tests.e2e.conftest import served
from tests.support.agent import ANSWER, ASKING, KNOWING, LOOKING, NO_BLANKS, agent_llama
from tests.support.tool_calls import NOW, WEATHER
from tests.support.triton import conforms

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def user(text):
    return {"role": "user", "content": text}


def chat(triton, said, **fields):
    """The answer, which must be the same streamed."""
    messages = [user(said)] if isinstance(said, str) else said
    body = {"model": "", "messages": messages, "extra_body": {"temperature": 0} | fields}
    whole, state = triton.openai.chat.completions.create(**body), ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in triton.openai.chat.completions.create(**body, stream=True, stream_options=usage):
        state.handle_chunk(conforms(chunk, ChatCompletionChunk, "reasoning", "reasoning_content"))
    streamed = state.current_completion_snapshot
    assert outcome(streamed) == outcome(whole)
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return conforms(whole, ChatCompletion, "reasoning", "reasoning_content")


def outcome(answer):
    message = answer.choices[0].message
    thought = getattr(message, "reasoning", None)
    assert thought == getattr(message, "reasoning_content", None)
    calls = [call.function.name for call in message.tool_calls or ()]
    return thought, message.content or "", calls, answer.choices[0].finish_reason


def test_a_thought_comes_apart_and_is_counted(agent):
    answer = chat(agent, "sunny")
    assert outcome(answer) == (KNOWING, ANSWER, [], "stop")
    assert answer.usage.completion_tokens == 10
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2
    assert chat(agent, "sunny", n=3).usage.completion_tokens_details.reasoning_tokens == 6
    assert outcome(chat(agent, "sunny", max_tokens=3)) == ("Now", "", [], "length")
    assert outcome(chat(agent, "sunny", include_reasoning=False)) == (None, ANSWER, [], "stop")


@pytest.mark.parametrize("opens", [False, True])
def test_a_budget_closes_the_thought_whoever_opened_it(agent, opens):
    fields = {"chat_template_kwargs": {"opens": opens}, "max_tokens": 20}
    assert outcome(chat(agent, "dwell", **fields))[1:] == ("", [], "length")
    answer = chat(agent, "dwell", thinking_token_budget=3, **fields)
    assert outcome(answer) == ("Hm, hmHm", "Quick.", [], "stop")
    assert answer.usage.completion_tokens_details.reasoning_tokens == 3


def test_an_effort_of_none_switches_thinking_off_even_with_no_switch(agent):
    switched = chat(agent, "dwell", reasoning_effort="none")
    assert outcome(switched) == (None, "Quick.", [], "stop")
    assert switched.usage.completion_tokens == 2
    # With tools, this template takes no notice of its switch.
    closed = chat(agent, "dwell", reasoning_effort="none", tools=[NOW])
    assert (outcome(closed), closed.usage.completion_tokens) == (outcome(switched), 6)
    assert outcome(chat(agent, "sunny", reasoning_effort="high"))[0] == KNOWING


def test_a_schema_binds_after_the_thought(agent):
    expected = ("Braces, then.", '{"city": "Oslo"}', [], "stop")
    assert outcome(chat(agent, "json", response_format=FORMAT)) == expected
    assert outcome(chat(agent, "json", response_format=FORMAT, tools=[NOW])) == expected
    assert outcome(chat(agent, "sunny", guided_choice=["no"])) == (KNOWING, "no", [], "stop")
    budget = {"guided_choice": ["no"], "thinking_token_budget": 1}
    assert outcome(chat(agent, "dwell", **budget)) == ("Hm", "no", [], "stop")


@pytest.mark.parametrize("choice", ["auto", "required", NOW | {"function": {"name": "weather"}}])
def test_a_call_comes_after_the_thought(agent, choice):
    answer = chat(agent, ASKING, tools=[NOW, WEATHER], tool_choice=choice)
    assert outcome(answer) == (LOOKING, "", ["weather"], "tool_calls")


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt(agent):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NOW]}}
    fields = {"tools": [NOW, WEATHER], "parallel_tool_calls": False, **NO_BLANKS}
    narrowed = chat(agent, ASKING, tool_choice=allowed, **fields)
    assert outcome(narrowed) == (LOOKING, "", ["now"], "tool_calls")
    assert narrowed.usage.prompt_tokens == chat(agent, ASKING, **fields).usage.prompt_tokens
    with pytest.raises(openai.BadRequestError, match=r"allowed_tools.tools\[0\].function.name is"):
        chat(agent, ASKING, tools=[WEATHER], tool_choice=allowed)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_an_earlier_thought_goes_back(agent, key):
    messages = [user("Hi"), {"role": "assistant", "content": "Yes", key: "Hm"}, user("So?")]
    assert "<assistant><think>Hm</think>Yes<end>" in agent.prompt_of(messages=messages)


def test_the_final_message_is_continued_even_within_its_thought(agent):
    def continued(start):
        messages = [user("Hi"), {"role": "assistant", "content": start}]
        return outcome(chat(agent, messages, continue_final_message=True))

    assert continued("It") == (None, " is sunny.", [], "stop")
    assert continued("<think>Now") == ("I know.", ANSWER, [], "stop")
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt is True"):
        chat(agent, "Hi", continue_final_message=True, add_generation_prompt=True)


def test_documents_hints_and_special_tokens(agent):
    assert '"text": "Wet"' in agent.prompt_of(messages=[user("Hi")], documents=[{"text": "Wet"}])
    hints = {"store": True, "verbosity": "low", "prompt_cache_retention": "24h"}
    hints |= {"service_tier": "flex", "prediction": {"type": "content", "content": "Say"}}
    assert outcome(chat(agent, "tags", **hints))[1] == "Say so."
    assert outcome(chat(agent, "tags", skip_special_tokens=False))[1] == "Say<system> so."
    assert outcome(chat(agent, "tags", skip_special_tokens=False, stop="tem"))[1] == "Say<sys"


def test_a_prompt_is_cut_to_its_last_tokens(agent, script):
    cut = chat(agent, "x" * 500 + "sunny", truncate_prompt_tokens=4)
    assert (cut.usage.prompt_tokens, outcome(cut)[1]) == (4, ANSWER)
    for fields, kept in (({"max_tokens": 96}, 4000), ({"max_tokens": 5000}, 2048)):
        _, _, answer = script.complete(
            prompt="x" * 5000 + " wide", truncate_prompt_tokens=-1, **fields
        )
        assert answer["usage"]["prompt_tokens"] == kept
    _, _, echoed = script.complete(prompt="x count", truncate_prompt_tokens=1, echo=True)
    assert echoed["choices"][0]["text"].startswith("count one")


def test_tritons_routes_give_the_thought_apart_only_if_asked(agent):
    asked = {"messages": json.dumps([user("sunny")])}
    guide = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '["no"]'}
    assert agent.generate(**asked)["text_output"] == f"<think>{KNOWING}</think>\n{ANSWER}"
    assert agent.generate(**asked, **guide)["text_output"] == "no"
    for model in ("ensemble", "ensemble_unary"):
        answer = agent.generate(model, **asked, **guide, return_reasoning=True)
        assert (answer["reasoning_output"], answer["text_output"]) == (KNOWING, "no")
    pieces = list(agent.client.stream(**asked, return_reasoning=True))
    assert "".join(each.reasoning for each in pieces) == KNOWING
    assert "".join(each.text for each in pieces) == ANSWER


def test_a_budget_gives_the_same_with_drafts_in_the_library(tmp_path, monkeypatch):
    # As on a large model; on a tiny one, drafts never pay.
    monkeypatch.setattr(StepCosts, "seconds", lambda self, work: 10 * work.steps + work.tokens / 2)
    form = StructuredOutputsParams(choice=["no"])
    params = SamplingParams(thinking_token_budget=41, structured_outputs=form, max_tokens=60)
    llm = LLM(agent_llama(tmp_path), speculative="ngram", max_model_len=256)
    [result] = llm.generate("Hi[dwell]", params)
    assert result.text == "<think>" + "Hm, hm" * 20 + "Hm\n</think>\n\nno"
    assert llm.engine.stats().accepted_draft_tokens > 0


@pytest.mark.slow
def test_smollm3_thinks_within_a_budget_and_then_keeps_to_a_schema():
    with served("HuggingFaceTB/SmolLM3-3B", "--max-model-len=2048") as triton:
        question, budget = "What is the capital of Norway?", {"thinking_token_budget": 24}
        answer = chat(triton, f"{question} Answer in JSON.", response_format=FORMAT, **budget)
        thought, content, _, reason = outcome(answer)
        assert "Norway" in thought and (json.loads(content)["city"], reason) == ("Oslo", "stop")
        assert 20 <= answer.usage.completion_tokens_details.reasoning_tokens <= 24
        for most in (0, 8):
            brief = [{"role": "system", "content": "Be brief."}, user("2+2?")]
            _, content, _, reason = outcome(
                chat(triton, brief, thinking_token_budget=most, max_tokens=40)
            )
            assert "4" in content and "think>" not in content and reason == "stop"
        plain = chat(triton, question, reasoning_effort="none", max_tokens=12)
        assert outcome(plain)[0] is None and "Oslo" in outcome(plain)[1]
        called = chat(triton, ASKING, tools=[WEATHER], tool_choice="required", **budget)
        assert outcome(called)[0] and outcome(called)[1:] == ("", ["weather"], "tool_calls")
