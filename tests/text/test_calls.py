"""Calls in each template's own spelling: they are read back, and held to their schemas."""

import json
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from headrace.text.calls.choice import Function
from headrace.text.chat import ChatTemplate
from headrace.text.conversation.messages import Call, Conversation, Message
from headrace.text.conversation.probes import IDS, TOOL
from tests.support.calls import Caller, loaded
from tests.support.schemas import FLAG, SCHEMAS, SMALL, array, record, text
from tests.support.templates import tokenizer_with


class Colour(str, Enum):
    red = "red"
    blue = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Generated(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    counts: dict[Colour, bool]
    id: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    nick: Annotated[str, pydantic.Field(max_length=4)] | None = None


ANY_TEXT = text()
WRITE = record(path=ANY_TEXT, lines=array(ANY_TEXT), force=FLAG, at=record(x=SMALL, y=ANY_TEXT))
WRITE["properties"] |= {"note": {"type": ["string", "null"]}, "ratio": {"type": "number"}}
FUNCTIONS = [Function("write", WRITE), Function("write_all", None), Function("ping", {})]
# Not in the schema's order, and with texts that look like other things.
ARGUMENTS = {
    "force": True,
    "at": {"x": -3, "y": 'a "b" {c}'},
    "path": "17",
    "lines": ["é龜🫠", "two\n lines\\n"],
    "note": "line 1\n<b>line 2</b>",
    "ratio": 0.5,
}


@pytest.fixture(
    scope="module",
    params=[pytest.param("tags as text", marks=pytest.mark.slow), "tags as special tokens"],
)
def caller(request, template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return Caller(tokenizer_with(template, folder, "special" in request.param))


def printed(caller, *calls):
    """As the template prints them; or if it does not, in the Hermes format."""

    def turn(message):
        conversation = Conversation([Message("user", "Hi"), message], [TOOL], opens_answer=False)
        return caller.renderer.render(conversation)

    before, after = turn(Message("assistant", "SAID")).split("SAID")
    made = tuple(Call(*call, id) for call, id in zip(calls, IDS, strict=False))
    try:
        whole = turn(Message("assistant", None, made))
    except Exception:
        if len(calls) > 1 and not printed(caller, calls[0]).startswith("<tool_call>"):
            return printed(caller, calls[0])
        whole = ""
    if calls[0][0] not in whole:
        objects = (json.dumps({"name": name, "arguments": each}) for name, each in calls)
        return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
    while not whole.startswith(before):
        before = before[: before.rindex("<")]
    answer = whole.removeprefix(before).partition(after)[0]
    return answer.removesuffix(caller.spelling.end_of_calls)


@pytest.mark.parametrize("is_forced", [False, True])
def test_what_the_template_prints_is_allowed_and_read_back(caller, is_forced):
    guide = caller.guide(FUNCTIONS, is_forced=is_forced)
    for calls in (
        [("write", ARGUMENTS)],
        [("write_all", {})],
        [("write", ARGUMENTS), ("ping", {})],
    ):
        answer = printed(caller, *calls)
        calls = [call for call in calls if call[0] in answer]  # some print one call only
        assert caller.accepts(guide, answer), answer
        content, read, are_whole = caller.read(guide, answer)
        assert (content, loaded(read), are_whole) == ("", calls, True)


def test_what_fits_no_tool_is_banned_or_is_no_call(caller):
    guide = caller.guide(FUNCTIONS)
    for call in [
        ("write", ARGUMENTS | {"force": "yes"}),
        ("write", ARGUMENTS | {"other": 1}),
        ("write", ARGUMENTS | {"at": {"x": 1, "y": "", "z": 1}}),
        ("write", {"path": "a"}),
    ]:
        assert not caller.accepts(guide, printed(caller, call)), call
    unknown = printed(caller, ("erase", {}))
    assert not caller.accepts(guide, unknown) or caller.read(guide, unknown) == (unknown, [], False)


def test_long_bounds_formats_and_types_that_json_lacks(caller):
    fitting = {
        "short": (text(minLength=1, maxLength=255), "a <b>c</b>", ""),
        "long": (text(maxLength=65535), "some words", None),
        "two": (text(minLength=2, maxLength=2), "a<", "abc"),
        "like": (text(pattern="^.{1,500}$"), "some words", ""),
        "link": (text(format="uri"), "https://example.org/a?b=c#d", "no link"),
        "v4": (text(format="ipv4"), "192.0.2.1", "192.0.2.256"),
        "v6": (text(format="ipv6"), "2001:db8::1", "1::2::3"),
        "host": (text(format="hostname"), "a-b.example", "-a"),
        "span": (text(format="duration"), "P1DT2H", "P"),
        "odd": ({"type": "str"}, "word", None),
        "lost": ({"$ref": "#/components/X"}, "word", None),
    }
    guide = caller.guide([Function("go", {"properties": {k: v[0] for k, v in fitting.items()}})])
    for key, (_, good, bad) in fitting.items():
        answer = printed(caller, ("go", {key: good}))
        assert caller.accepts(guide, answer), key
        assert loaded(caller.read(guide, answer)[1]) == [("go", {key: good})]
        assert bad is None or not caller.accepts(guide, printed(caller, ("go", {key: bad}))), key


def test_a_call_within_a_thought_is_free_and_is_no_call(caller):
    guide, (start, end) = caller.guide(FUNCTIONS), caller.spelling.thoughts[0]
    rejected, made = printed(caller, ("write", {"path": "Brest"})), printed(caller, ("ping", {}))
    if end in rejected:
        rejected = rejected.partition(end)[0]
    is_shown = caller.spelling.shows_thought
    for prompt, opening in [("Hi", start), (f"Hi{start}\n", "")][: 1 + is_shown]:
        guide, answer = caller.guide(FUNCTIONS, prompt), f"{opening}{rejected} No.{end}\n{made}"
        read = caller.parts(guide.calls.syntax, guide.place, answer)
        assert caller.accepts(guide, answer)
        assert ("Brest" in read.reasoning, "Brest" in read.content) == (is_shown, not is_shown)
        assert loaded(caller.read(guide, answer)[1]) == [("ping", {})]


def assert_wanders_within(caller, parameters, seeds, strict=True):
    guide = caller.guide([Function("go", parameters, strict)], allows_several=False)
    start = printed(caller, ("go", {}))
    start = start[: start.index("go") + 2]
    start += '", "parameters":' if start.startswith("{") else ""
    for seed in seeds:
        ids = caller.wander(guide, start, seed)
        content, calls, is_whole = caller.read(guide, ids, seed)
        assert (content, is_whole) == ("", True), caller.tokenizer.backend.decode(ids, False)
        [(_, arguments)] = loaded(calls)
        jsonschema.validate(arguments, parameters)
        yield ids, arguments, guide


def test_once_a_call_is_open_any_way_on_fits_the_schema(caller):
    for _, arguments, _ in assert_wanders_within(caller, Generated.model_json_schema(), range(3)):
        assert arguments["pet"].keys() <= {"kind", "purrs", "friend"}
        Generated.model_validate(arguments)


@pytest.mark.slow
def test_so_for_many_kinds_of_schema(caller):
    for schema in SCHEMAS:
        parameters = record(value=schema) | {"$defs": schema.get("$defs", {})}
        assert len(list(assert_wanders_within(caller, parameters, range(2)))) == 2


def test_an_answer_that_is_cut_anywhere_is_taken_back(caller):
    guide, chat = caller.guide(FUNCTIONS), ChatTemplate(caller.tokenizer)
    ids = caller.tokenizer.encode(printed(caller, ("write", ARGUMENTS)))
    for end in range(0, len(ids), 7):
        content, calls, is_whole = caller.read(guide, ids[:end])
        made = [{"id": "call_1", "function": {"name": n, "arguments": a}} for n, a in calls]
        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": content or None, "tool_calls": made},
            {"role": "tool", "tool_call_id": "call_1", "content": "Again"}
            if made
            else {"role": "user", "content": "Again"},
        ]
        prompt = caller.tokenizer.decode(chat.encode(json.dumps(messages), json.dumps([TOOL])))
        assert "Again" in prompt and all("write" in prompt for _ in made)
        assert not is_whole or loaded(calls) == [("write", ARGUMENTS)]
