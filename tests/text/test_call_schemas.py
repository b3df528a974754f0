"""Schemas as generators write them, and what is free or bound under `tool_choice: auto`."""

import json

import pytest

from headrace import InvalidRequestError
from headrace.text.calls.choice import Function
from tests.support.calls import END, Caller
from tests.support.schemas import FLAG, chain, record, text
from tests.support.templates import TEMPLATES, tokenizer_with


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return Caller(tokenizer_with(TEMPLATES["tags and whole tools"], folder, special=False))


def call(**arguments):
    return f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>"


def loose(**properties):
    return {"type": "object", "properties": properties}


PLACE = {"$ref": "#/$defs/place"}
LOOKS_AHEAD = text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[\w.]+@[\w.]+$")
# Each with a value that must pass, and one that must not.
ENFORCED = [
    (PLACE, {"city": "Cork"}, {"city": "Cork", "made_up": 1}),
    ({"type": "array", "items": PLACE}, [{"city": ""}], [{"made_up": 1}]),
    ({"anyOf": [PLACE, {"type": "null"}]}, None, {"made_up": 1}),
    ({"allOf": [PLACE], "description": "as pydantic 1 has it"}, {}, {"made_up": 1}),
    ({"allOf": [PLACE, loose(ok=FLAG)]}, {"city": "", "ok": True}, {"ok": 1}),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62) - 5, 2**63),
    ({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}, 1.5, "1"),
    ({"propertyNames": text(), "additionalProperties": FLAG}, {"a": True}, {"a": 1}),
    ({"type": "object", "propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}),
    ({"type": "object", "propertyNames": text(pattern="^x")}, {"x1": 1}, {"b": 1}),
    ({"$ref": "#"}, {"v": {}}, {"w": 1}),
]
LEFT_OUT = [
    ({"type": "array", "items": FLAG, "uniqueItems": True}, [True], [1]),
    (LOOKS_AHEAD, "a@example.org", "no address"),
    ({"oneOf": [text(), text(maxLength=3)]}, "a long text", 5),
    ({"type": "STRING"}, "a", None),
    ({"$ref": "#/$defs/nowhere"}, 5, None),
]


def guide_for(caller, schema, strict):
    parameters = loose(v=schema) | {"$defs": {"place": loose(city=text())}}
    return caller.guide([Function("f", parameters, strict)])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_a_schema_binds_whether_or_not_it_is_strict(caller, schema, good, bad, strict):
    guide = guide_for(caller, schema, strict)
    assert caller.accepts(guide, call(v=good)) and not caller.accepts(guide, call(v=bad))


@pytest.mark.parametrize(("schema", "good", "bad"), LEFT_OUT)
def test_what_cannot_be_enforced_is_left_out_unless_the_tool_is_strict(caller, schema, good, bad):
    guide = guide_for(caller, schema, strict=False)
    assert caller.accepts(guide, call(v=good))
    assert bad is None or not caller.accepts(guide, call(v=bad))
    with pytest.raises(InvalidRequestError, match="parameters of 'f' cannot be") as refusal:
        guide_for(caller, schema, strict=True)
    assert refusal.value.field == "tools"


def test_arguments_come_in_any_order_but_once_each(caller):
    guide = caller.guide([Function("f", loose(a=FLAG, b=FLAG, c=FLAG) | {"required": ["b"]})])
    assert caller.accepts(guide, call(c=True, a=True, b=True))
    assert not caller.accepts(guide, call(c=True, a=True))
    assert not caller.accepts(guide, call(b=True, c=True).replace('"c"', '"b"'))


def test_many_tools_with_many_parameters(caller):
    wide = record(**{f"p{number}": FLAG for number in range(70)})
    others = [Function(f"g{n}", record(**{f"a{n}": text(maxLength=n + 1)})) for n in range(1023)]
    guide = caller.guide([Function("f", wide), *others])
    arguments = dict.fromkeys(wide["properties"], True)
    assert caller.accepts(guide, call(**arguments))
    assert caller.accepts(guide, call(a7="short").replace('"f"', '"g7"'))
    del arguments["p69"]
    assert not caller.accepts(guide, call(**arguments))


def test_a_chain_of_references_too_long_to_compile_ends_nothing_but_its_request(caller):
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        caller.guide([Function("f", chain(30_000), strict=True)])


def test_text_is_free_but_for_a_token_that_would_open_a_call_wrongly(caller):
    guide = caller.guide([Function("f")])
    assert caller.follow(guide, "Any text, {even} <this>").mask() is None
    allowed, ids = caller.allowed(caller.follow(guide, "So <tool_call")), caller.tokenizer.encode
    assert [bool(allowed[ids(each)[0]]) for each in (">", "s", ">,")] == [True, True, False]
    assert not caller.allowed(caller.follow(guide, "So <tool_call>"))[END]
    assert caller.follow(guide, call() + " and then").mask() is None


def test_without_parallel_calls_the_answer_ends_after_one(caller):
    guide = caller.guide([Function("f")], allows_several=False)
    allowed = set(caller.allowed(caller.follow(guide, call())).nonzero()[0])
    assert END in allowed and caller.tokenizer.decode(list(allowed - {END})).isspace()
    assert not caller.accepts(guide, call() + "\n" + call())
    assert not caller.accepts(guide, call() + "\n" * 100)
