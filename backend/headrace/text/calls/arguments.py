"""Reads a call's arguments in any format, and gives them out as JSON while they arrive."""

import json
from collections.abc import Callable, Mapping, Sequence

import regex

from headrace.text.calls.cursor import Cursor, Reading
from headrace.text.calls.formats import BLANK, Keyed, escaped, pattern
from headrace.text.calls.schemas import kind_of

_Give = Callable[[str], None]
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# The look ahead makes a word wait until it is known to be whole.
_LEXEME = regex.compile(r'(?P<space>\s)|(?P<word>[\w.+-]+(?=[^\w.+-]))|(?P<sign>[{}\[\],:"])')
_IN_STRING = regex.compile(r'[^"\\\n]+|\\.|"')
_BARE_KEY = regex.compile(r"\s*([^\s:{}\[\],][^:{}\[\],]*):")


class Broken(Exception):
    """The text does not go on as a call must."""


def read_json(cursor: Cursor, give: _Give, quote: str = '"') -> Reading[None]:
    """One value. With another quote, strings have no escapes and keys are bare."""
    brackets: list[str] = []
    last, is_json = "", quote == '"'
    while True:
        is_at_bare_key = not is_json and last in ("{", ",") and brackets[-1] == "{"
        if is_at_bare_key and (key := (yield from cursor.match(_BARE_KEY))[1]):
            give(json.dumps(key[1], ensure_ascii=False) + ":")
        if not is_json and (yield from cursor.match(r"\s*" + escaped(quote)))[1]:
            yield from _read_raw_text(cursor, quote, give)
            last = quote
        elif not (found := (yield from cursor.match(_LEXEME))[1]):
            raise Broken
        elif found.lastgroup == "space":
            give(found[0] if brackets else "")
            continue
        else:
            give(_PYTHON_WORDS.get(last := found[0], last))
            if last == '"':
                yield from _read_string(cursor, give)
            elif last in "{[":
                brackets.append(last)
            elif found.lastgroup == "sign" and not brackets:
                raise Broken
            elif last in "}]":
                brackets.pop()
        if not brackets:
            return


def read_keyed(
    cursor: Cursor, give: _Give, keyed: Keyed, kinds: Mapping[str, Sequence[str]], ends: str
) -> Reading[None]:
    """Up to the pattern `ends`, which it does not pass."""
    openings = [keyed.before_other, keyed.before_text][: 1 + keyed.has_raw_text]
    after_key = "|".join(map(escaped, sorted(openings, key=len, reverse=True)))
    key = rf"{BLANK}{pattern(keyed.before_key)}([^\n]+?)({after_key})"
    separator = pattern(keyed.separator)
    give("{")
    for count in range(2**31):
        before = BLANK + separator if count and separator else ""
        which, found = yield from cursor.match(f"(?={BLANK}(?:{ends}))", before + key)
        if which <= 0:
            break
        give(", " * bool(count) + json.dumps(found[1], ensure_ascii=False) + ": ")
        declared = kinds.get(found[1])
        is_text = keyed.has_raw_text and found[2] == keyed.before_text
        # Where all values open alike, only the schema tells a text from the others.
        is_unclear = is_text and keyed.before_text == keyed.before_other
        if is_unclear and declared and (declared == ["string"] or "string" not in declared):
            is_text, is_unclear = declared == ["string"], False
        if is_unclear:
            pieces: list[str] = []
            yield from cursor.read_until(keyed.after_text, pieces.append)
            give(_typed("".join(pieces), declared))
        elif is_text:
            yield from _read_raw_text(cursor, keyed.after_text, give)
        else:
            yield from read_json(cursor, give, keyed.quote)
            if keyed.after_other.strip():
                yield from cursor.match(r"\s*" + pattern(keyed.after_other))
    if which < 0:
        raise Broken
    give("}")


def _read_string(cursor: Cursor, give: _Give) -> Reading[None]:
    while found := (yield from cursor.match(_IN_STRING))[1]:
        give(found[0])
        if found[0] == '"':
            return
    raise Broken


def _read_raw_text(cursor: Cursor, ending: str, give: _Give) -> Reading[None]:
    give('"')
    yield from cursor.read_until(
        ending, lambda raw: give(json.dumps(raw, ensure_ascii=False)[1:-1])
    )
    give('"')


def _typed(raw: str, kinds: Sequence[str] | None) -> str:
    """The value that the text spells, if the schema allows one of its type; else the text."""
    text = _PYTHON_WORDS.get(raw.strip(), raw.strip())
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
        kind = kind_of(value)
    except (ValueError, RecursionError):
        kind = "string"
    allowed = kinds is None or kind in kinds
    allowed = allowed or (kind == "integer" and "number" in (kinds or ()))
    return text if allowed and kind != "string" else json.dumps(raw, ensure_ascii=False)
