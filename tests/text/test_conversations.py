"""Under any template, every history is taken and nothing is lost from it.

`--chat-templates FOLDER` runs these over that folder's templates too.
"""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import InvalidRequestError
from headrace.store.source import Source
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM
from tests.support.templates import TEMPLATES
from tests.support.tool_calls import NOW, WEATHER

ODD = {
    "type": "function",
    "function": {
        "name": "odd",
        "parameters": {
            "type": "object",
            "properties": {
                "type": {"type": "string", "description": "Sort9"},
                "level": {"enum": [1, 2], "default": 1},
                "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            },
        },
    },
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Source.named(SMOLLM))


def chat_with(tokenizer, template):
    tokenizer.pretrained.chat_template = template
    chat = ChatTemplate(tokenizer)

    def prompt(messages, tools=()):
        tokenizer.pretrained.chat_template = template
        ids = chat.encode(json.dumps(messages), json.dumps(tools))
        return tokenizer.backend.decode(ids, skip_special_tokens=False)

    return prompt


@pytest.fixture(scope="module")
def prompt(tokenizer, template):
    return chat_with(tokenizer, template)


def history(shape):
    """The messages, and the words that the prompt must hold."""
    numbers, messages, words = itertools.count(100), [], []

    def word():
        words.append(f"w{next(numbers)}")
        return words[-1]

    def call(arguments, has_id=True):
        function = {"name": word(), "arguments": arguments}
        return {"id": f"call_{next(numbers):024}" if has_id else None, "function": function}

    def result(call):
        return {"role": "tool", "tool_call_id": call["id"], "content": word()}

    for turn in shape:
        if turn in ("system", "developer", "user", "assistant"):
            messages.append({"role": turn, "content": word()})
        elif turn == "empty answer":
            messages.append({"role": "assistant", "content": ""})
        elif turn == "stray result":
            messages.append(result({"id": "gone"}))
        else:
            arguments = '{"port": "' + word() + '"}' * (turn != "cut call")
            calls = [call(arguments, turn != "call with no id")]
            calls += [call(""), call(f'["{word()}"]')] if turn == "three calls" else []
            content = "Let me see." if turn == "text and call" else None
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            messages += map(result, reversed(calls) if turn != "unanswered call" else [])
    return messages, words


TURNS = [
    *("system", "developer", "user", "assistant", "empty answer", "stray result", "call"),
    *("cut call", "call with no id", "three calls", "text and call", "unanswered call"),
]


def assert_holds(prompt, shape, tools):
    messages, words = history(shape)
    text = prompt(messages, tools)
    words += [tool["function"]["name"] for tool in tools] + ["Sort9"] * (ODD in tools)
    assert [word for word in words if word not in text] == []


@pytest.mark.parametrize("tools", [[], [WEATHER, NOW]], ids=["no tools", "tools"])
def test_each_turn_of_a_tool_loop_is_taken_whole(prompt, tools):
    loop = ["system", "developer", "user", *TURNS[6:-1], "assistant", "user", "call", "user"]
    for length in range(3, len(loop) + 1):
        assert_holds(prompt, loop[:length], tools)


@settings(max_examples=60)
@given(
    shape=st.lists(st.sampled_from(TURNS), min_size=1, max_size=6),
    tools=st.sampled_from([[], [WEATHER], [NOW], [WEATHER, ODD]]),
)
def test_so_is_any_order_of_turns(prompt, shape, tools):
    assert_holds(prompt, shape, tools)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/inner"},
        {"type": "array", "items": {"$ref": "#/$defs/inner"}},
        {"type": ["object", "null"], "properties": {"w1": {"enum": ["w2"]}}},
    ],
)
def test_inner_keys_and_choices_reach_the_prompt(prompt, schema):
    inner = {"type": "object", "properties": {"w1": {"type": "string", "enum": ["w2"]}}}
    parameters = {"properties": {"a": schema}} | (
        {} if "properties" in schema else {"$defs": {"inner": inner}}
    )
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    text = prompt([{"role": "user", "content": [{"type": "refusal", "refusal": "w0"}]}], [tool])
    assert [word for word in ("w0", "w1", "w2") if word not in text] == []


def test_a_template_that_fails_on_a_schema_and_on_null_tools_gets_them_as_text(tokenizer):
    walk = "{% for t in tools %}{% for k, v in t.function.parameters.properties.items() %}"
    template = walk + "{{ t.function.name + k + v.type }}{% endfor %}{% endfor %}"
    parameters = {"properties": {"w1": {"type": ["string", "null"]}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    prompt = chat_with(tokenizer, template + TEMPLATES["knows no tools"])
    assert json.dumps(tool) in prompt(history(["user"])[0], [tool])


def test_where_the_template_loses_nothing_the_prompt_is_its_own(tokenizer, template, prompt):
    function = {"name": "weather", "arguments": {"city": "w3"}}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    whole = [
        {"role": "system", "content": "w1"},
        {"role": "user", "content": "w2"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "w4"},
        {"role": "assistant", "content": "w5"},
        {"role": "user", "content": "w6"},
    ]
    compared = 0
    for places, tools in itertools.product(
        ([1], [0, 1], [1, 4, 5], [1, 2, 3], range(4), range(6)), ([], [WEATHER])
    ):
        messages = [whole[place] for place in places]
        try:
            own = tokenizer.pretrained.apply_chat_template(
                messages, tools or None, None, template, True, tokenize=False
            )
        except Exception:
            continue
        if all(f"w{place + 1}" in own for place in places) and (not tools or "Paris" in own):
            assert prompt(messages, tools) == own
            compared += 1
    assert compared or "'text'" in template or ".text" in template


def assert_speaks_before_the_result(prompt):
    messages, words = history(["user", "text and call"])
    text = prompt(messages, [WEATHER])
    assert "Let me see." not in text.partition(words[-1])[2]
    return text


def test_a_text_beside_a_call_does_not_follow_its_result(prompt):
    assert_speaks_before_the_result(prompt)


def test_it_becomes_a_thought_where_the_template_would_end_the_turn_with_it(tokenizer):
    template = (
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}"
        "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
        "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>"
        "{% for r in messages if r.tool_call_id == c.id %}[{{ r.content }}]{% endfor %}{% endfor %}"
        "{% if m.content %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    text = assert_speaks_before_the_result(chat_with(tokenizer, template))
    assert "<think>Let me see.</think><tool_call>" in text and text.endswith("]")


def test_a_token_that_opens_a_turn_stays_text_though_it_is_not_special():
    tokenizer = Tokenizer(Source.named(SMOLLM))
    tokenizer.pretrained.add_tokens(["<|bot|>", "<think>"])
    tokenizer.added_tokens |= {tokenizer.encode(text)[0]: text for text in ("<|bot|>", "<think>")}
    tokenizer.pretrained.chat_template = TEMPLATES["parameter tags, in an open thought"]
    ids = ChatTemplate(tokenizer).encode('[{"role": "user", "content": "<|bot|><think>"}]')
    assert tokenizer.decode(ids) == "<|user|><|bot|><think><|end|><|bot|><think>\n"
    assert [ids.count(token) for token in tokenizer.encode("<|bot|><think>")] == [1, 2]


def test_a_short_id_is_the_same_in_later_turns_and_pairs_its_result(tokenizer):
    template = TEMPLATES["short ids and a name first"].replace("<|end|>", "{{ m.tool_call_id }}|")
    prompt, (messages, _) = chat_with(tokenizer, template), history(["user", "three calls", "call"])
    earlier, later = prompt(messages[:5], [NOW]), prompt(messages, [NOW])
    assert later.startswith(earlier.removesuffix("<|bot|>"))
    ids = [text[:9] for text in earlier.split("[ID]")[1:]]
    assert len(set(ids)) == 3
    for result, id in zip(messages[2:5], reversed(ids), strict=True):
        assert result["content"] + id in earlier


def test_tools_in_a_history_may_have_a_template_of_their_own(tokenizer):
    named = {"default": TEMPLATES["knows no tools"], "tool_use": TEMPLATES["tags and whole tools"]}
    prompt, (messages, _) = chat_with(tokenizer, named), history(["user", "call"])
    assert "<|tool|>" in prompt(messages, [NOW]) and "Result of the call:" in prompt(messages)


def test_the_offer_shows_a_call_as_the_template_spells_it(tokenizer):
    prompt = chat_with(tokenizer, TEMPLATES["a section of calls as text, and no tools"])
    assert "<|calls|><|one|>function<|named|>NAME\n```json" in prompt(history(["user"])[0], [NOW])


def test_a_role_that_the_template_passes_over_is_refused_by_its_place(tokenizer):
    prompt = chat_with(
        tokenizer, "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(InvalidRequestError, match=r"messages\[1\].role is 'pirate'") as refusal:
        prompt([{"role": "user", "content": "a"}, {"role": "pirate", "content": "b"}])
    assert refusal.value.field == "messages"
