"""What to send: made-up prompts, or those of a user's file."""

import io
import json
import random
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace_client.wire import ClientError, Messages

# Each is one token in the usual vocabularies.
_WORDS = re.findall(
    r"\w+",
    """time year people way day man thing life child world school state family student group
    country problem hand part place case week company system program question work number night
    point home water room mother area money story fact month book eye job word business issue side
    kind head house service friend father power hour game line end member law car city name""",
)
_TEXT_KEYS = ("prompt", "text", "text_input")
_LENGTH_KEYS = ("max_tokens", "output_tokens", "output_length")
_NOT_USERS = frozenset({"system", "assistant", "gpt", "chatgpt", "bing", "bard"})
_NOT_BLANK = re.compile(r"[^\s\ufeff]")


@dataclass(frozen=True)
class Prompt:
    text: str | None = None
    messages: Messages | None = None
    max_tokens: int | None = None


def synthetic(tokens: int, rng: random.Random) -> Iterator[Prompt]:
    """All different, so that the prefix cache does not flatter the server."""
    while True:
        yield Prompt(" ".join(rng.choices(_WORDS, k=tokens)))


def read_prompts(file: Path) -> list[Prompt]:
    """From JSON Lines, a JSON list such as ShareGPT's, or text with a prompt on each line."""
    try:
        data = file.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if _is_json(file, text):
            prompts = [each for place, record in _records(text) if (each := _prompt(place, record))]
        else:
            prompts = [Prompt(line) for line in text.split("\n") if _NOT_BLANK.search(line)]
    except OSError as error:
        raise ClientError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ClientError(f"in {file}, line {line} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ClientError(f"in {file}, {error}") from None
    if not prompts:
        raise ClientError(f"{file} holds no prompts")
    return prompts


def _is_json(file: Path, text: str) -> bool:
    named = file.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return named or re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def _records(text: str) -> Iterator[tuple[str, Any]]:
    """Each with words that say where it is."""
    decoder, end, counted, line = json.JSONDecoder(), 0, 0, 1
    while found := _NOT_BLANK.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            # The fault of a line that was cut short shows only on the next.
            at = error.lineno if found[0] == "[" else line
            raise ValueError(f"line {at} is not valid JSON: {error.msg}") from None
        if isinstance(value, list):
            yield from ((f"entry {number}", each) for number, each in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _prompt(place: str, record: Any) -> Prompt | None:
    """None for a conversation in which the user says nothing, as many of ShareGPT's are."""

    def bad(value: Any, wanted: str) -> ValueError:
        return ValueError(f"{place} has {reprlib.repr(value)}, where it needs {wanted}")

    fields = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(fields, dict):
        raise bad(record, "an object or a text")
    length = _first(fields, _LENGTH_KEYS)
    if isinstance(length, float) and length.is_integer():  # as pandas writes a column with gaps
        length = int(length)
    if length is not None and (type(length) is not int or not 0 < length < 2**31):
        raise bad(length, "a whole number of tokens, above 0")
    if (text := _first(fields, _TEXT_KEYS)) is not None:
        if not isinstance(text, str) or not text:
            raise bad(text, "a prompt's text")
        return Prompt(text, max_tokens=length)

    turns = _first(fields, ("messages", "conversations"))
    if turns is None:
        raise bad(record, f"one of the keys {', '.join(_TEXT_KEYS)}, messages or conversations")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise bad(turns, "a list of turns")
    speakers = [str(_first(turn, ("role", "from"))).strip().lower() for turn in turns]
    asked = [number for number, speaker in enumerate(speakers) if speaker in ("user", "human")]
    if not asked:
        if not _NOT_USERS.issuperset(speakers):
            raise bad(turns, 'a turn with "role": "user", or "from": "human"')
        return None
    if "role" in turns[0]:
        for turn in turns[: asked[-1] + 1]:
            has_content = isinstance(turn.get("content"), str | list) or turn.get("tool_calls")
            if not (isinstance(turn.get("role"), str) and has_content):
                raise bad(turn, "a turn whose role and content are text")
        return Prompt(messages=turns[: asked[-1] + 1], max_tokens=length)
    text = turns[asked[0]].get("value")
    if not isinstance(text, str):
        raise bad(turns[asked[0]], "a turn whose value is text")
    return Prompt(text, max_tokens=length) if text else None


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
