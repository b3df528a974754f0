"""Tool calls through the gateway, with the official client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.e2e.conftest import served
from tests.support.tool_calls import NOW, WEATHER, thinking_llama


def ask(triton, content, tools=(WEATHER, NOW), **fields):
    """Content, calls and reason, which must be the same streamed and not."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    fields |= {"model": "ensemble", "messages": messages, "tools": list(tools)}
    whole = triton.openai.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in triton.openai.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    answers = []
    for answer in (whole, state.current_completion_snapshot):
        [choice] = answer.choices
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        named = [(call.function.name, call.function.arguments) for call in calls]
        answers.append((choice.message.content or None, named, choice.finish_reason))
    assert answers[0] == answers[1]
    return answers[0]


def test_auto_reads_the_hermes_format(guarded):
    calls = [("weather", '{"city": "Zürich"}'), ("now", "{}")]
    assert ask(guarded, "count") == ("Let me look.", calls, "tool_calls")
    assert ask(guarded, "count", parallel_tool_calls=False)[1] == calls[:1]
    cut = ("Let me look.", [("weather", '{"city": ')], "length")
    assert ask(guarded, "count", max_tokens=3) == cut


def test_auto_reads_the_llama_3_format(guarded):
    assert ask(guarded, "spaces") == (None, [("weather", '{"city": "Paris"}')], "tool_calls")


def test_an_answer_is_text_unless_it_calls_a_tool_on_offer(guarded):
    assert ask(guarded, "wide") == ("龜🫠 done", [], "stop")
    text = '{"name": "weather", "parameters": {"city": "Paris"}}'
    assert ask(guarded, "spaces", tools=[NOW]) == (text, [], "stop")
    assert ask(guarded, "spaces", tool_choice="none") == (text, [], "stop")


def test_tools_go_through_the_template_unless_the_choice_is_none(guarded):
    def prompt_tokens(**fields):
        messages = [{"role": "user", "content": "wide"}]
        create = guarded.openai.chat.completions.create
        return create(model="", messages=messages, **fields).usage.prompt_tokens

    assert prompt_tokens(tools=[NOW], tool_choice="none") == prompt_tokens()
    assert prompt_tokens(tools=[NOW]) > prompt_tokens() + len(json.dumps([NOW])) - 5


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


class Trip(pydantic.BaseModel):
    start: Place
    end: Place


def test_a_named_choice_is_forced_by_its_schema_references_included(smollm):
    tools = [WEATHER, openai.pydantic_function_tool(Trip)]
    choice = {"type": "function", "function": {"name": "Trip"}}
    content, [(name, arguments)], reason = ask(smollm, "Hi", tools, tool_choice=choice, seed=1)
    assert (content, name, reason) == (None, "Trip", "tool_calls")
    Trip.model_validate_json(arguments)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_required_choice_calls_something(smollm, parallel):
    fields = {"tool_choice": "required", "parallel_tool_calls": parallel, "temperature": 0}
    content, calls, reason = ask(smollm, "What is the weather in Paris?", max_tokens=150, **fields)
    assert (content, reason) == (None, "tool_calls") and calls
    for name, arguments in calls:
        schema = WEATHER["function"]["parameters"] if name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(arguments), schema)


def test_with_a_response_format_the_answer_is_a_call_or_fits_it(guarded):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    fields = {"response_format": form, "parallel_tool_calls": False, "temperature": 0}
    assert ask(guarded, "wide", logit_bias={7 + ord("7"): 100}, **fields) == ("7", [], "stop")
    to_a_call = {7 + ord("<"): 100, 7 + ord("\n"): -100, 7 + ord("n"): -0.5}
    content, [(name, _)], _ = ask(guarded, "spaces", max_tokens=200, logit_bias=to_a_call, **fields)
    assert (content, name) == (None, "weather")


def test_a_call_and_its_result_can_be_sent_back(smollm):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    create, fields = smollm.openai.chat.completions.create, {"tools": [WEATHER], "temperature": 0}
    choice = {"type": "function", "function": {"name": "weather"}}
    first = create(model="", messages=messages, tool_choice=choice, **fields)
    called = first.choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Sunny"}
    second = create(model="", messages=[*messages, called, result], max_tokens=5, **fields)
    assert second.usage.prompt_tokens > first.usage.total_tokens


def forced(triton, parameters, strict=False, **fields):
    function = {"name": "look", "parameters": parameters, "strict": strict}
    tool = {"type": "function", "function": function}
    choice = {"type": "function", "function": {"name": "look"}}
    fields |= {"tool_choice": choice, "temperature": 0, "max_tokens": 80}
    _, [(_, arguments)], reason = ask(triton, "Is it raining in Oslo?", [tool], **fields)
    assert reason == "tool_calls"
    return json.loads(arguments)


def test_a_forced_call_has_no_keys_but_its_parameters_and_no_stop_string_cuts_it(smollm):
    assert forced(smollm, {"type": "object", "properties": {}}) == {}
    city = {"properties": {"city": {"enum": ["Oslo"], "format": "path"}}, "required": ["city"]}
    assert forced(smollm, city, stop=["Os", "\n"]) == {"city": "Oslo"}


def test_a_schema_that_cannot_be_used_is_blamed_on_the_tool(guarded):
    with pytest.raises(openai.BadRequestError, match="parameters of 'look' cannot") as refusal:
        forced(guarded, {"properties": {"x": {"type": "array", "uniqueItems": True}}}, strict=True)
    assert refusal.value.param == "tools"


def test_a_free_call_that_a_stop_string_cuts_is_not_reported_as_made(guarded):
    assert ask(guarded, "count", stop="Zürich")[2] == "stop"


@pytest.mark.parametrize("answer", [{"name": "weather"}, {"name": "weather", "arguments": {}}])
def test_an_answer_in_the_response_format_is_no_call_though_it_looks_like_one(guarded, answer):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": answer}}}
    no_tag = {7 + ord("{"): 50}
    content, calls, _ = ask(guarded, "wide", response_format=form, logit_bias=no_tag, seed=0)
    assert (json.loads(content), calls) == (answer, [])


def test_a_token_that_would_break_an_open_call_is_not_chosen(guarded):
    """The script says Zürich, which this tool does not take."""
    tool = json.loads(json.dumps(WEATHER).replace("Z\\u00fcrich", "Cork"))
    _, [(name, arguments), *_], _ = ask(guarded, "count", [tool], temperature=0, max_tokens=80)
    assert name == "weather" and json.loads(arguments)["city"] in ("Paris", "Cork")


def test_a_call_that_was_cut_short_can_be_sent_back(guarded):
    messages, create = (
        [{"role": "user", "content": "count"}],
        guarded.openai.chat.completions.create,
    )
    fields = {"model": "", "tools": [WEATHER, NOW], "temperature": 0}
    cut = create(messages=messages, max_tokens=3, **fields).choices[0].message
    assert cut.tool_calls[0].function.arguments == '{"city": '
    result = {"role": "tool", "tool_call_id": cut.tool_calls[0].id, "content": "Not JSON; count"}
    again = create(messages=[*messages, cut, result], **fields)
    assert again.choices[0].finish_reason == "tool_calls"


@pytest.mark.slow
def test_a_call_in_special_tokens_is_read_and_one_in_a_thought_is_not(tmp_path):
    with served(thinking_llama(tmp_path), "--stream-delay-ms=0") as triton:
        content, calls, reason = ask(triton, "count", temperature=0)
        assert (calls, reason) == ([("weather", '{"city": "Paris"}')], "tool_calls")
        assert content == "<think>[CALL]weather[WITH]{} No.</think>"
        assert ask(triton, "count", temperature=0, tool_choice="none")[1] == []


@pytest.mark.slow
def test_the_default_model_never_returns_a_call_that_is_not_valid(default_model):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": city}}
    questions = ["Weather in Tokyo, please.", "Is it raining in Oslo?", "Call a function.", "Hi"]
    questions += ["Get the weather for Cork.", "Call get_weather for Lima."]
    made = 0
    for question in questions:
        fields = {"model": "", "tools": [tool], "n": 8, "seed": 0, "max_tokens": 150}
        answer = default_model.openai.chat.completions.create(
            messages=[{"role": "user", "content": question}], **fields
        )
        for choice in (each for each in answer.choices if each.finish_reason != "length"):
            assert "<tool_call>" not in (choice.message.content or "")
            for call in choice.message.tool_calls or ():
                arguments, made = json.loads(call.function.arguments), made + 1
                assert call.function.name == "get_weather" and arguments.keys() == {"city"}
                jsonschema.validate(arguments, city)
    assert made >= 8
