"""A thought, a call and an answer in each template's own spelling, on all three APIs.

`--chat-templates FOLDER` runs these over that folder's templates too.
"""

import json

import anthropic
import pytest

from tests.e2e import test_messages as messages
from tests.e2e import test_reasoning as completions
from tests.e2e import test_responses as responses
from tests.e2e.conftest import served
from tests.support.calls import Caller
from tests.support.reciter import reciter
from tests.support.templates import tokenizer_with
from tests.support.tool_calls import WEATHER
from tests.text.conftest import pytest_generate_tests  # noqa: F401
from tests.text.test_calls import printed
from tests.text.test_thinking import marks

pytestmark = pytest.mark.slow
ASKING, THOUGHT, CITY = "Tell me. " * 200, "Let me think.", {"city": "Paris"}
TEXT = json.dumps(CITY)


@pytest.fixture(scope="module")
def recital(thinking_template, tmp_path_factory):
    """The server, and the fields that ask it for a text and for a call."""
    folder = tmp_path_factory.mktemp("reciter")
    caller = Caller(tokenizer := tokenizer_with(thinking_template, folder, special=True))
    (start, to_text, to_call), spelling = marks(caller), caller.spelling
    variables = {"enable_thinking": True}
    prompt = tokenizer.pretrained.apply_chat_template(
        [messages.user("Hi")], add_generation_prompt=True, tokenize=False, **variables
    )
    thought = start * (not prompt.rstrip().endswith(start)) + THOUGHT
    call = printed(caller, ("weather", CITY)).rpartition(caller.syntax.reasoning[1])[2]
    answers = [
        thought + to_text + TEXT + spelling.end_of_turn,
        thought + to_call + call + (spelling.end_of_calls or spelling.end_of_turn),
    ]
    starts = reciter(folder, tokenizer, answers, tokenizer.encode(spelling.end_of_turn)[0])
    with served(folder) as triton:
        fields = {"chat_template_kwargs": variables, "temperature": 0}
        yield triton, *(fields | {"truncate_prompt_tokens": start} for start in starts)


def test_chat_completions(recital):
    triton, says, calls = recital
    for fields in ({}, {"tools": [WEATHER]}, {"response_format": completions.FORMAT}):
        answer = completions.chat(triton, ASKING, **says, **fields)
        assert completions.outcome(answer) == (THOUGHT, TEXT, [], "stop")
    for choice in ("auto", "required", {"type": "function", "function": {"name": "weather"}}):
        answer = completions.chat(triton, ASKING, tools=[WEATHER], tool_choice=choice, **calls)
        assert completions.outcome(answer) == (THOUGHT, "", ["weather"], "tool_calls")
        assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments) == CITY


def test_responses(recital):
    triton, says, calls = recital
    called, _ = responses.respond(triton, ASKING, tools=[responses.WEATHER], extra_body=calls)
    thought, (kind, arguments) = responses.told(called)
    assert (thought, kind, json.loads(arguments)) == (("reasoning", THOUGHT), "function_call", CITY)
    result = {"type": "function_call_output", "call_id": called.output[1].call_id, "output": "Sun"}
    fields = {"tools": [responses.WEATHER], "previous_response_id": called.id}
    answer, _ = responses.respond(triton, [result], extra_body=says, **fields)
    assert responses.told(answer)[-1][1].endswith(TEXT) and answer.status == "completed"


def test_messages(recital):
    triton, says, calls = recital
    url, fields = triton.openai_url.removesuffix("/v1"), {"tools": [messages.WEATHER]}
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        called = messages.send(client, ASKING, extra_body=calls, **fields, **messages.THINKING)
        answer = messages.send(client, ASKING, extra_body=says, **fields, **messages.THINKING)
    assert messages.told(called) == [THOUGHT, ("weather", CITY), "tool_use"]
    assert messages.told(answer) == [THOUGHT, TEXT, "end_turn"]
