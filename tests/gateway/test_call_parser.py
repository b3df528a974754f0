import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.gateway.call_parser import CallParser

F = '{"name": "f", "arguments": {"a": [1, {"b": "}\\"{"}]}}'
CALL_F = ("f", '{"a": [1, {"b": "}\\"{"}]}')
G = '{"name":"g","parameters":{}}'
CASES = [
    (f"<tool_call>\n{F}\n</tool_call>", "", [CALL_F]),
    (
        f"Sure.\n\n<tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>\n",
        "Sure.",
        [CALL_F, ("g", "{}")],
    ),
    (f"<tool_call>{G}</tool_call> [1] and so on ", " [1] and so on ", [("g", "{}")]),
    (f"<tool_call>{G}</tool_call> then <tool_call>{G}", " then", [("g", "{}")] * 2),
    (f"<tool_call>[{F}, {G}]</tool_call>", "", [CALL_F, ("g", "{}")]),
    ('<tool_call>{"arguments": {"é": 1}, "name": "f"}</tool_call>', "", [("f", '{"é": 1}')]),
    ('<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [("f", "{}")]),
    ('<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
    (f"<|python_tag|>{G}; {F}", "", [("g", "{}"), CALL_F]),
    (' {"type": "function", "name": "g", "parameters": {"x": 1}}', "", [("g", '{"x": 1}')]),
    (f"[\n  {G},\n  {G}\n]", "", [("g", "{}")] * 2),
    ('{"name": "f", "arguments": {"a": "cut', "", [("f", '{"a": "cut')]),
]
TEXTS = [
    "",
    " a < b <tool ",
    "[1, 2]",
    '{"name": "f", "age": 3}',
    '{"name": "h", "arguments": {}}',
    '{"name": ["f"]}',
    f"For example, {F} calls it.",
    "<tool_call>oops</tool_call>",
    'Here: <tool_call>{"name": "f", "argu',
    "<tool_call>{'name': 'f'}</tool_call>",
]


def parsed(pieces):
    parser, content, calls = CallParser({"f", "g"}), "", []
    for number, piece in enumerate(pieces, 1):
        out = parser.push(piece, is_last=number == len(pieces))
        content += out.content
        for call in out.calls:
            calls += [(call.name, "")] if call.name else []
            assert call.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return content, calls


@pytest.mark.parametrize(("text", "content", "calls"), CASES + [(t, t, []) for t in TEXTS])
def test_wherever_the_text_is_cut(text, content, calls):
    assert parsed([*text, ""]) == (content, calls)
    for cut in range(len(text) + 1):
        assert parsed([text[:cut], text[cut:]]) == (content, calls)


def test_text_and_arguments_come_out_as_they_arrive():
    parser = CallParser({"f"})
    assert parser.push("Let me").content == "Let me"
    assert parser.push(" see <tool_").content == " see"
    [call] = parser.push('call>{"name": "f", "arguments": {"a": "lo').calls
    assert (call.name, call.arguments) == ("f", '{"a": "lo')


FRAGMENTS = [
    F,
    G,
    "<tool_call>",
    "</tool_call>",
    "<tool_",
    "{",
    "}",
    '"',
    "\\",
    " ",
    "\n",
    "[",
    ",",
    "x",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10), st.sets(st.integers(0, 200)))
def test_any_mixture_reads_the_same_in_pieces_and_loses_no_text_without_a_call(fragments, cuts):
    text = "".join(fragments)
    content, calls = parsed([text])
    edges = [0, *sorted(cuts), None]
    assert parsed([text[a:b] for a, b in itertools.pairwise(edges)]) == (content, calls)
    assert calls or content == text
