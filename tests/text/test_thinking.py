"""Thoughts in each template's own marks: read apart, held to a budget, and taken back."""

import json
import re

import numpy as np
import pytest

from headrace.text.calls.choice import Function
from headrace.text.calls.syntax import Place
from headrace.text.chat import ChatTemplate
from headrace.text.conversation.probes import TOOL
from tests.support.calls import END, Caller, loaded
from tests.support.templates import tokenizer_with
from tests.text.test_calls import printed

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
THOUGHT = 'Is it {"a": 2}?\n\nNo: é龜🫠 <b>.'
ASKED = {"role": "user", "content": "Hi"}
CALL = {"id": "a1b2c3d4e", "function": {"name": "look", "arguments": '{"place": "here"}'}}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "Rain"}


@pytest.fixture(
    scope="module",
    params=[pytest.param("tags as text", marks=pytest.mark.slow), "tags as special tokens"],
)
def caller(request, thinking_template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    caller = Caller(tokenizer_with(thinking_template, folder, "special" in request.param))
    assert caller.spelling.shows_thought
    return caller


def marks(caller):
    """What opens a thought, what leads from it to a text, and what leads to a call."""
    start, end = caller.syntax.reasoning
    header, new_turn = caller.syntax.framing or ("\n\n", "")
    return start, end + new_turn + header, end + (new_turn or "\n")


def accepts(caller, guide, text):
    """Where marks are plain text, no token may run from one into the next."""
    every = map(re.escape, (*caller.syntax.reasoning, *caller.syntax.framing))
    pieces = re.split(f"({'|'.join(every)})", text)
    return caller.accepts(guide, [t for piece in pieces for t in caller.tokenizer.encode(piece)])


def test_a_thought_comes_apart_whoever_opens_it_and_its_tokens_are_counted(caller):
    start, to_text, _ = marks(caller)
    thought, encode = f"\n{THOUGHT}\n", caller.tokenizer.encode
    for prompt, opening in (("Hi", start), (f"Hi{start}\n", "")):
        ids = [*encode(opening), *encode(thought), *encode(f"{to_text}Yes. ")]
        read = caller.parts(caller.syntax, caller.syntax.place_after(prompt), ids)
        assert (read.reasoning, read.content) == (THOUGHT, "Yes. ")
        assert read.reasoning_tokens == len(encode(thought.rstrip()))


def test_a_thought_that_is_cut_short_is_no_answer_and_a_later_one_is_text(caller):
    start, end = caller.syntax.reasoning
    cut = caller.parts(caller.syntax, Place(), f"{start}Well, ")
    assert (cut.reasoning, cut.content) == ("Well,", "")
    later = caller.parts(caller.syntax, Place(), f"Write {start}it{end} so.")
    assert (later.reasoning, later.reasoning_tokens) == ("", 0) and "it" in later.content


def test_only_the_begun_answer_can_leave_a_thought_open(caller):
    start, end = caller.syntax.reasoning
    within = caller.syntax.place_within
    assert within(f"What is {start}?<|bot|>It is", len("It is")) == Place(is_start=False)
    assert within(f"Hi<|bot|>{start}\nSo", len("So")) == Place(end)


def test_a_schema_binds_after_the_thought_or_from_the_start(caller):
    start, to_text, _ = marks(caller)
    guide, answer = caller.after_thought(caller.structure(json=SCHEMA)), '{"a": 1}'
    assert accepts(caller, guide, answer)
    assert accepts(caller, guide, start + THOUGHT + to_text + answer)
    for wrong in (
        "Sure",
        start + THOUGHT,
        start + THOUGHT + to_text,
        start + THOUGHT + to_text + '{"a": 2}',
        start + THOUGHT + to_text + start + to_text + answer,
    ):
        assert not accepts(caller, guide, wrong), wrong
    opened = caller.after_thought(caller.structure(json=SCHEMA), is_open=True)
    assert accepts(caller, opened, THOUGHT + to_text + answer) and not accepts(
        caller, opened, answer
    )


def test_no_token_carries_text_past_the_end_of_a_thought(caller):
    end = caller.syntax.reasoning[1]
    guide = caller.after_thought(caller.structure(choice=["yes"]), is_open=True)
    constraint = guide.start()
    for letter in end[:-1]:
        constraint.accept(*caller.tokenizer.encode(letter))
    allowed = {caller.tokenizer.piece(t) for t in np.flatnonzero(caller.allowed(constraint))}
    assert {text for text in allowed if text.startswith(">")} == {">"} and " the" in allowed


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_call_binds_after_the_thought(caller, is_forced):
    start, _, to_call = marks(caller)
    calls = caller.guide([Function("go", SCHEMA)], is_forced=is_forced)
    guide = caller.after_thought(calls, budget=100, binds=is_forced)
    empty = "".join(caller.syntax.reasoning)
    good, bad = (
        start
        + THOUGHT
        + to_call
        + printed(caller, ("go", {"a": a})).rpartition(marks(caller)[1])[2]
        for a in (1, 2)
    )
    good, bad = good.replace(empty, ""), bad.replace(empty, "")
    assert accepts(caller, guide, good) and not accepts(caller, guide, bad)
    assert caller.parts(calls.calls.syntax, Place(), good).reasoning == THOUGHT
    content, read, are_whole = caller.read(calls, good)
    assert (content, loaded(read), are_whole) == ("", [("go", {"a": 1})], True)


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_budget_closes_the_thought_and_no_other_opens(caller, budget):
    start, end = caller.syntax.reasoning
    guide = caller.after_thought(None, budget=budget, binds=False)
    constraint, ids = caller.follow(guide, start), caller.tokenizer.encode(start)
    [word] = caller.tokenizer.encode(" more")
    while not (said := caller.tokenizer.backend.decode(ids, False)).endswith(end):
        allowed = caller.allowed(constraint)
        ids.append(word if allowed[word] else int(*np.flatnonzero(allowed)))
        constraint.accept(ids[-1])
    assert said == start + (" more" * budget or "\n") + "\n" + end
    assert caller.parts(caller.syntax, Place(), ids).reasoning_tokens == budget
    assert caller.allowed(constraint)[[word, END]].all()
    *opening, last = caller.tokenizer.encode(start)
    for token in opening:
        constraint.accept(token)
    assert not caller.allowed(constraint)[last]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("content", [None, "Let me see."])
def test_a_thought_goes_back_if_the_template_prints_one(caller, key, content):
    def prompt(**said):
        messages = [ASKED, {"role": "assistant", "tool_calls": [CALL], **said}, RESULT]
        ids = ChatTemplate(caller.tokenizer).encode(json.dumps(messages), json.dumps([TOOL]))
        return caller.tokenizer.backend.decode(ids, False)

    template = caller.tokenizer.pretrained.chat_template
    prints = any(f".{name}" in template for name in ("reasoning", "thinking", "get('reasoning"))
    text = prompt(content=content, **{key: "Hmm, hmm."})
    assert ("Hmm, hmm." in text) == prints
    assert text.count("<tool_call>") == prompt(content=content).count("<tool_call>")


SWITCHED = "{{ messages[0].content }}|{{ 'on' if enable_thinking | default(true) else 'off' }}"
OTHER_SWITCH = "{{ messages[0].content }}|{{ 'on' if thinking else 'off' }}"
LEVELS = "{{ messages[0].content }}|{{ reasoning_effort | default('medium') }}"
TWO_LEVELS = (
    "{% if reasoning_effort | default('none') not in ['none', 'high'] %}"
    "{{ raise_exception('no') }}{% endif %}" + LEVELS
)


@pytest.mark.parametrize(
    ("source", "by_effort"),
    [
        (SWITCHED, {None: "on", "none": "off", "minimal": "on", "high": "on"}),
        (OTHER_SWITCH, {None: "off", "none": "off", "low": "on"}),
        (LEVELS, {None: "medium", "none": "low", "minimal": "low", "high": "high", "max": "high"}),
        (TWO_LEVELS, {"none": "none", "low": "high", "xhigh": "high"}),
    ],
    ids=["enable_thinking", "thinking", "any level", "two levels"],
)
def test_an_effort_sets_the_templates_own_switch(tmp_path, source, by_effort):
    tokenizer = tokenizer_with(source, tmp_path, special=False)
    chat, messages = ChatTemplate(tokenizer), json.dumps([ASKED])

    def shown(effort, **variables):
        return tokenizer.decode(chat.encode(messages, "", json.dumps(variables), effort=effort))

    assert {effort: shown(effort).removeprefix("Hi|") for effort in by_effort} == by_effort
    own = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
    assert shown("none", **own) == shown(None, **own)


def test_a_template_that_shows_no_thought_has_no_reasoning(tmp_path):
    caller = Caller(tokenizer_with("{{ messages[-1].content }}", tmp_path, special=False))
    read = caller.parts(caller.syntax, Place(), "<think>So</think> it goes")
    assert (read.reasoning, read.content) == ("", "<think>So</think> it goes")


def test_documents_reach_the_prompt_under_any_template(template, tmp_path):
    tokenizer = tokenizer_with(template, tmp_path, special=False)
    variables = json.dumps({"documents": [{"title": "Weirs", "text": "A weir holds water."}]})
    ids = ChatTemplate(tokenizer).encode(json.dumps([ASKED]), "", variables)
    assert tokenizer.decode(ids).count("A weir holds water.") == 1


def test_a_template_that_prints_documents_gets_them_as_they_are(tmp_path):
    source = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{{ messages[0].content }}"
    tokenizer = tokenizer_with(source, tmp_path, special=False)
    variables = json.dumps({"documents": [{"title": "Weirs", "text": "Wet"}]})
    ids = ChatTemplate(tokenizer).encode(json.dumps([ASKED]), "", variables)
    assert tokenizer.decode(ids) == "[Wet]Hi"
