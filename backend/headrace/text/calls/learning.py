"""Learns how a model spells a call and a thought, by comparing what its template prints."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq

from headrace.text.calls.channels import CHANNEL, CONSTRAINT, in_any_order, text_headers
from headrace.text.calls.formats import (
    BLANK,
    COMMON_FORMATS,
    COMMON_MARKS,
    COMMON_THOUGHT,
    HERMES_EXAMPLE,
    CallFormat,
    Keyed,
    atoms,
    escaped,
    is_mark,
    joined,
    optional,
    pattern,
)
from headrace.text.conversation.messages import THOUGHT_KEYS, Call, Conversation, Json, Message
from headrace.text.conversation.probes import IDS, TOOL
from headrace.text.conversation.rendering import Renderer

_TEXT, _THOUGHT, _NAME, _NAME_2 = "q7text", "q7thought", "q7name", "q7second"
_KEY, _KEY_2, _VALUE, _VALUE_2, _NUMBER = "q7a", "q7b", "q7value", "q7other", 7391
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}"\s*:\s*"{_VALUE}"\s*\}}')
# A model need not make up the id that a history shows.
_ID = re.compile(
    r'(,\s*"\w+":\s*"{0}"|"\w+":\s*"{0}",|(?:<[^<>\s]+>|\[[A-Z_]+\]){0})'.format(IDS[0])
)
_ASKED = Message("user", "Hello")


@dataclass(frozen=True)
class Spelling:
    # The template's own first.
    formats: tuple[CallFormat, ...] = COMMON_FORMATS
    example: str = HERMES_EXAMPLE
    # What opens a thought, and what closes it.
    thoughts: tuple[tuple[str, str], ...] = (COMMON_THOUGHT,)
    # Whether the template itself shows the first of those.
    shows_thought: bool = False
    # Texts that only frame the parts of an answer: a text's header, and a further message's start.
    framing: tuple[str, ...] = ()
    # A pattern for each way in which the model writes that header.
    headers: str = ""
    # All of the above in plain text, in which to look for special tokens.
    marks: str = COMMON_MARKS
    # What comes right after an answer, and after calls if that differs.
    end_of_turn: str = ""
    end_of_calls: str = ""


class _Unreadable(Exception):
    """The template prints no such thing, or in a form that is not understood."""


class _Answers:
    """What the template prints for an assistant's turn."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.before_text, self.after_text = _split(self.whole(Message("assistant", _TEXT)), _TEXT)

    def whole(self, *turns: Message, opens_answer: bool = False, **variables: bool) -> str:
        try:
            conversation = Conversation([_ASKED, *turns], [TOOL], variables, [], opens_answer)
            return self._renderer.render(conversation)
        except Exception as error:
            raise _Unreadable from error

    def of_calls(self, *arguments: Json) -> str:
        calls = tuple(map(Call, (_NAME, _NAME_2), arguments, IDS))
        return _without_start(self.whole(Message("assistant", None, calls)), self.before_text)


def learn_spelling(renderer: Renderer) -> Spelling:
    try:
        answers = _Answers(renderer)
    except _Unreadable:
        return Spelling()
    spelling = Spelling(end_of_turn=answers.after_text.lstrip())
    for learn in (_with_calls, _with_thought, _with_framing):
        try:
            spelling = learn(spelling, answers)
        except _Unreadable:
            continue
    return spelling


def _with_calls(spelling: Spelling, answers: _Answers) -> Spelling:
    one = answers.of_calls({_KEY: _VALUE})
    opening, rest = _split(one, _NAME)
    keyed = None
    if found := _JSON_ARGUMENTS.search(rest):
        middle, tail = rest[: found.start()], rest[found.end() :]
    else:
        middle, keyed, tail = _keyed_arguments(answers, rest)
    closing, end_of_calls = tail.partition(answers.after_text or "\0")[0], ""
    if closing == tail and is_mark(last := "".join(atoms(tail.rstrip())[-1:])):
        closing, end_of_calls = tail.rstrip().removesuffix(last), last
    between = _between_calls(answers, _NAME + rest.removesuffix(tail))
    if between is not None and between.endswith(opening.lstrip()):
        alone = between.removesuffix(opening.lstrip()).strip()
        if tail.strip().startswith(alone):
            closing, between = alone, None
    example = one.removesuffix(tail) + closing
    for word, shown in ((_NAME, "NAME"), (_KEY, "PARAMETER"), (_VALUE, "VALUE")):
        example = example.replace(word, shown)
    own = _format(opening, middle, closing, between, keyed)
    nested = keyed.quote if keyed else ""
    return replace(
        spelling,
        formats=tuple(dict.fromkeys([*own, *spelling.formats])),
        example=example.strip(),
        marks=spelling.marks + example + (between or "") + nested + CONSTRAINT,
        end_of_calls=end_of_calls,
    )


def _keyed_arguments(answers: _Answers, one: str) -> tuple[str, Keyed, str]:
    def after_name(arguments: Json) -> str:
        return _split(answers.of_calls(arguments), _NAME)[1]

    none = after_name({})
    middle = none.removesuffix(tail := _without_start(none, one))
    before_key, before_text, after_text = _split(one.removeprefix(middle), _KEY, _VALUE)
    _, before_other, after_other = _split(after_name({_KEY: _NUMBER}), _KEY, str(_NUMBER))
    if not (after_text.endswith(tail) and after_other.endswith(tail)):
        raise _Unreadable
    after_text, after_other = after_text.removesuffix(tail), after_other.removesuffix(tail)
    gap = _split(after_name({_KEY: _VALUE, _KEY_2: _VALUE_2}), _VALUE, _KEY_2)[1]
    separator = gap.removeprefix(after_text).removesuffix(before_key)
    quote = before_text.removeprefix(before_other)
    if f"{{{_KEY_2}:{quote}{_VALUE}" not in after_name({_KEY: {_KEY_2: _VALUE}}):
        quote = '"'
    if not (after_text.strip() and before_other.strip() and quote):
        raise _Unreadable
    keyed = Keyed(before_key, before_text, after_text, before_other, after_other, separator, quote)
    return middle, keyed, tail


def _between_calls(answers: _Answers, first_call: str) -> str | None:
    try:
        return _split(answers.of_calls({_KEY: _VALUE}, {}), first_call, _NAME_2)[1]
    except _Unreadable:  # it takes one call a turn
        return None


def _format(
    opening: str, middle: str, closing: str, between: str | None, keyed: Keyed | None
) -> list[CallFormat]:
    if not opening.strip() or _NAME in middle + closing:
        raise _Unreadable
    first, *inner = atoms(opening.strip())
    trigger = escaped(first) if is_mark(first) else pattern(opening)
    if not is_mark(first) and ("{" in opening or not re.search(r"\w", opening)):
        trigger = ""  # ordinary text may start in this way too
    own = CallFormat(
        _before_name(opening),
        _with_optional_id(middle),
        _with_optional_id(closing),
        trigger,
        None if between is None else _before_name(between),
        keyed,
        only_at_start=not trigger and first in "{[",
    )
    for common in () if keyed else COMMON_FORMATS:
        pairs = ((common.opening, opening), (common.middle, middle), (common.closing, closing))
        if all(re.fullmatch(known, text.strip()) for known, text in pairs):
            return [common]
    if CHANNEL in middle:
        return [in_any_order(own, middle)]
    tag = "".join(inner).strip()
    if keyed and between is None and is_mark(first) and re.match(r"<\w+", tag):
        # Such models often leave out the outer pair of tags.
        end = "".join(atoms(closing.strip())[:-1])
        return [own, replace(own, opening=pattern(tag), trigger=pattern(tag), closing=pattern(end))]
    return [own]


def _before_name(text: str) -> str:
    return _with_optional_id(text) + BLANK * text[-1:].isspace()


def _with_optional_id(text: str) -> str:
    if not (found := _ID.search(text)):
        return pattern(text)
    before, _, after = found[0].partition(IDS[0])
    id_pattern = optional(pattern(before) + "[A-Za-z0-9_-]{1,40}" + pattern(after))
    return joined(pattern(text[: found.start()]), id_pattern + pattern(text[found.end() :]))


def _with_thought(spelling: Spelling, answers: _Answers) -> Spelling:
    pair = _printed_thought(answers) or _thought_in_prompt(answers) or _cut_thought(answers)
    if pair is None:
        raise _Unreadable
    thoughts = tuple(dict.fromkeys([pair, *spelling.thoughts]))
    marks = spelling.marks + "".join(pair)
    return replace(spelling, thoughts=thoughts, shows_thought=True, marks=marks)


def _printed_thought(answers: _Answers) -> tuple[str, str] | None:
    thinking = dict.fromkeys(THOUGHT_KEYS, _THOUGHT)
    for calls in ((), (Call(_NAME, {}, IDS[0]),)):
        turn = Message("assistant", None if calls else _TEXT, calls, others=thinking)
        with suppress(_Unreadable):
            before, after = _split(answers.whole(turn, enable_thinking=True), _THOUGHT)
            opened = re.search(r"(?:<[^<>\s]+>\w+)?(?:<[^<>\s]+>|\[[A-Z_]+\])\w*(?=\s*$)", before)
            closed = "".join(atoms(after.lstrip())[:1])
            if opened and is_mark(closed):
                return _opening_of_thought(opened[0], answers.before_text), closed
    return None


def _thought_in_prompt(answers: _Answers) -> tuple[str, str] | None:
    """The empty one that switches thinking off, or one that is left open."""
    empty = answers.whole(opens_answer=True, enable_thinking=False)
    if tags := re.search(r"([<\[]([\w:]+)[>\]])\s*([<\[]/\2[>\]])\s*$", empty):
        return tags[1], tags[3]
    prompt = answers.whole(opens_answer=True, enable_thinking=True, thinking=True)
    tag = re.search(r"<([\w:]*(?:think|thought|reason)\w*)>\s*$", prompt)
    return (f"<{tag[1]}>", f"</{tag[1]}>") if tag else None


def _cut_thought(answers: _Answers) -> tuple[str, str] | None:
    """One that the template takes out of an earlier answer."""
    start, end = COMMON_THOUGHT
    history = answers.whole(Message("assistant", start + _THOUGHT + end + _TEXT), _ASKED)
    return COMMON_THOUGHT if _TEXT in history and _THOUGHT not in history else None


def _opening_of_thought(found: str, before_text: str) -> str:
    """Without the turn's own header, which it may have run into."""
    header = "".join(atoms(found)[:2])
    return found.removeprefix(header) or found if header in before_text else found


def _with_framing(spelling: Spelling, answers: _Answers) -> Spelling:
    """For a template whose answer is several messages, each with a header."""
    prompt, asked = answers.whole(opens_answer=True), answers.whole()
    header = answers.before_text.removeprefix(prompt).strip()
    is_thought = any(mark in header for pair in spelling.thoughts for mark in pair)
    if not header or not answers.before_text.startswith(prompt) or is_thought:
        raise _Unreadable
    framing = tuple(filter(None, (header, _without_start(prompt, asked).strip())))
    headers = text_headers(header) if header.startswith(CHANNEL) else escaped(header)
    marks = spelling.marks + "".join(framing)
    return replace(spelling, framing=framing, headers=headers, marks=marks)


def _split(text: str, *markers: str) -> list[str]:
    """The texts before, between and after them."""
    parts = []
    for marker in markers:
        before, found, text = text.partition(marker)
        if not found:
            raise _Unreadable
        parts.append(before)
    return [*parts, text]


def _without_start(text: str, other: str) -> str:
    """What follows the whole atoms that both start with."""
    mine = atoms(text)
    shared = sum(takewhile(bool, map(eq, mine, atoms(other))))
    return "".join(mine[shared:])
