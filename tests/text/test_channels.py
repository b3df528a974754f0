"""Answers of several messages, with the headers that gpt-oss writes and its template does not."""

import pytest

from headrace.text.calls.choice import Function
from headrace.text.calls.syntax import Place
from tests.support.calls import Caller
from tests.support.templates import tokenizer_with

GO = [Function("go", {"properties": {"a": {"const": 1}}, "required": ["a"]})]
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
CALLS = [
    f'{header}<|message|>{{"a":1}}'
    for header in (
        "<|channel|>commentary to=functions.go <|constrain|>json",
        "<|channel|>commentary to=functions.go",
        "<|channel|>analysis to=functions.go code",
        " to=functions.go<|channel|>commentary <|constrain|>json",
        " to=functions.go<|channel|>analysis json",
    )
]


@pytest.fixture(scope="module")
def caller(channel_template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return Caller(tokenizer_with(channel_template + "{# <|constrain|> #}", folder, special=True))


def told(caller, syntax, answer):
    return [
        (part.name or part.kind, part.text) for part in caller.parts(syntax, Place(), answer).parts
    ]


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_recipient_makes_a_call_on_either_channel(caller, is_forced):
    calls = caller.guide(GO, is_forced=is_forced)
    guide = caller.after_thought(calls) if is_forced else calls
    for call in CALLS:
        assert caller.accepts(guide, call) and caller.accepts(guide, THOUGHT + call), call
        assert not caller.accepts(guide, THOUGHT + call.replace(":1", ":2")), call
        read = told(caller, calls.calls.syntax, THOUGHT + call)
        assert read == [("reasoning", "Hm."), ("go", '{"a":1}')]
    assert not caller.follow(guide, THOUGHT + "<|channel|>analysis to=python")


def test_a_preamble_is_content_and_a_thought_may_follow_it(caller):
    guide, answer = caller.guide(GO), THOUGHT + PREAMBLE + CALLS[0]
    assert caller.accepts(guide, answer)
    assert told(caller, guide.calls.syntax, answer)[1:] == [("content", "Wait."), ("go", '{"a":1}')]
    read = caller.parts(caller.syntax, Place(), THOUGHT + PREAMBLE + THOUGHT + FINAL + "Yes.")
    assert (read.reasoning, read.content) == ("Hm.\n\nHm.", "Wait.\n\nYes.")


@pytest.mark.parametrize("kind", ["", " json", " <|constrain|>json", "<|constrain|>JSON"])
def test_no_part_of_a_header_is_content_wherever_the_answer_is_cut(caller, kind):
    ids = caller.tokenizer.encode(f"{THOUGHT}<|channel|>final{kind}<|message|>Yes")
    for syntax in (caller.syntax, caller.guide(GO).calls.syntax):
        said = [caller.parts(syntax, Place(), ids[: end + 1]).content for end in range(len(ids))]
        assert said == [""] * (len(ids) - 1) + ["Yes"]


def test_a_forced_call_cannot_open_the_final_channel(caller):
    forced, either = caller.guide(GO, is_forced=True), caller.guide(GO, answer={"type": "object"})
    assert not caller.follow(caller.after_thought(forced), THOUGHT + "<|channel|>final")
    assert caller.accepts(caller.after_thought(either), THOUGHT + FINAL + "{}")
