"""The formats that are read under every template, and text that only looks like a call."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.text.calls.choice import Function, ToolChoice
from headrace.text.calls.learning import Spelling
from headrace.text.calls.parser import CallParser
from headrace.text.calls.syntax import Place, Syntax

SYNTAX = Syntax.of(ToolChoice([Function("f"), Function("g")]), Spelling(), {})
F = '{"name": "f", "arguments": {"a": [1, {"b": "}\\"{"}]}}'
CALL_F = ("f", '{"a": [1, {"b": "}\\"{"}]}')
G, CALL_G = '{"name":"g","parameters":{}}', ("g", "{}")
CASES = [
    (f"<tool_call>\n{F}\n</tool_call>", "", [CALL_F]),
    (
        f"Sure.\n\n<tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>\n",
        "Sure.",
        [CALL_F, CALL_G],
    ),
    (f"<tool_call>{G}</tool_call> [1] and so on ", " [1] and so on ", [CALL_G]),
    (f"<tool_call>{G}</tool_call> then <tool_call>{G}", " then", [CALL_G] * 2),
    (f"<tool_call>[{F}, {G}]</tool_call>", "", [CALL_F, CALL_G]),
    (f"<|python_tag|>{G}; {F}", "", [CALL_G, CALL_F]),
    (' {"type": "function", "name": "g", "parameters": {"x": 1}}', "", [("g", '{"x": 1}')]),
    (f"[\n  {G},\n  {G}\n]", "", [CALL_G] * 2),
    ('{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
    (f"<think>{F}</think>\n{G}", f"<think>{F}</think>", [CALL_G]),
    # A broken call leaves what follows it to be read.
    (f"<tool_call>{{oops <tool_call>{G}</tool_call>", "<tool_call>{oops", [CALL_G]),
    (
        f'<tool_call>{{"name": "f", "arguments": {{"a": "open\nSo: <tool_call>{G}</tool_call>',
        "\nSo:",
        [("f", '{"a": "open'), CALL_G],
    ),
]
TEXTS = [
    "",
    " a < b <tool ",
    "[1, 2]",
    '{"name": "f", "age": 3}',
    '{"name": "h", "arguments": {}}',
    '{"name": ["f"]}',
    f"For example, {F} calls it.",
    f"<think><tool_call>{F}</tool_call>",
    "<tool_call>oops</tool_call>",
    'Here: <tool_call>{"name": "f", "argu',
    "<tool_call>{'name': 'f'}</tool_call>",
]


def parsed(pieces):
    parser, content, calls = CallParser(SYNTAX, Place()), "", []
    for number, piece in enumerate(pieces, 1):
        out = parser.push(piece, is_last=number == len(pieces))
        content += out.content
        for call in out.calls:
            calls += [(call.name, "")] if call.name else []
            assert call.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + call.text)
    return content, calls


def cut(text, cuts):
    return [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]


@pytest.mark.parametrize(("text", "content", "calls"), CASES + [(t, t, []) for t in TEXTS])
def test_wherever_the_text_is_cut(text, content, calls):
    assert parsed([*text, ""]) == (content, calls)
    for place in range(len(text) + 1):
        assert parsed(cut(text, [place])) == (content, calls)


def test_text_and_arguments_come_out_as_they_arrive():
    parser = CallParser(SYNTAX, Place())
    assert parser.push("Let me").content == "Let me"
    assert parser.push(" see <tool_").content == " see"
    [call] = parser.push('call>{"name": "f", "arguments": {"a": "lo').calls
    assert (call.name, call.text) == ("f", '{"a": "lo')


MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
FRAGMENTS = [F, G, *MARKS, "<tool_", *'{}"\\ \n[,x']
CUTS = st.sets(st.integers(0, 200))


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10), CUTS)
def test_any_mixture_reads_the_same_in_pieces_and_loses_no_text_without_a_call(fragments, cuts):
    text = "".join(fragments)
    content, calls = parsed([text])
    assert parsed(cut(text, cuts)) == (content, calls)
    assert calls or content == text


STRINGS = st.lists(st.sampled_from([*'{}[]"\\,: \né😀', *MARKS])).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | STRINGS,
    lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner),
    max_leaves=4,
)


@given(
    calls=st.lists(
        st.tuples(st.sampled_from("fg"), st.dictionaries(STRINGS, VALUES, max_size=2)),
        min_size=1,
        max_size=3,
    ),
    style=st.fixed_dictionaries({"indent": st.none() | st.just(1), "ensure_ascii": st.booleans()}),
    is_list=st.booleans(),
    cuts=CUTS,
)
def test_calls_with_any_arguments_are_read_back_as_they_were_written(calls, style, is_list, cuts):
    objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tagged = "".join(f"\n<tool_call>{json.dumps(each, **style)}</tool_call>" for each in objects)
    content, read = parsed(cut(json.dumps(objects, **style) if is_list else "Sure." + tagged, cuts))
    assert [(name, json.loads(arguments)) for name, arguments in read] == calls
    assert content == ("" if is_list else "Sure.")
