"""Tool calls with any arguments come back whole, however the text is cut."""

import itertools
import json

from hypothesis import given
from hypothesis import strategies as st

from headrace.gateway.call_parser import CallParser

NAMES = ["f", 'a "b" {é}']
TEXTS = st.lists(st.sampled_from([*'{}[]"\\,: \né😀', "<tool_call>", "</tool_call>"])).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=4,
)
CALLS = st.tuples(st.sampled_from(NAMES), st.dictionaries(TEXTS, VALUES, max_size=2))


@given(
    calls=st.lists(CALLS, min_size=1, max_size=3),
    style=st.fixed_dictionaries(
        {
            "indent": st.none() | st.just(1),
            "sort_keys": st.booleans(),
            "ensure_ascii": st.booleans(),
        }
    ),
    key=st.sampled_from(["arguments", "parameters"]),
    is_list=st.booleans(),
    cuts=st.sets(st.integers(0, 300)),
)
def test_calls_are_read_back_as_they_were_written(calls, style, key, is_list, cuts):
    objects = [{"name": name, key: arguments} for name, arguments in calls]
    tagged = "".join(f"\n<tool_call>{json.dumps(each, **style)}</tool_call>" for each in objects)
    text = json.dumps(objects, **style) if is_list else "Sure." + tagged
    parser = CallParser(NAMES)
    results = [
        parser.push(text[a:b], b is None) for a, b in itertools.pairwise([0, *sorted(cuts), None])
    ]
    pieces = [piece for result in results for piece in result.calls]
    read = []
    for _, group in itertools.groupby(pieces, lambda piece: piece.index):
        parts = list(group)
        read.append((parts[0].name, json.loads("".join(part.arguments for part in parts))))
    assert read == calls
    assert "".join(result.content for result in results) == ("" if is_list else "Sure.")
