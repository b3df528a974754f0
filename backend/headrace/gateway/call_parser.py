"""Finds tool calls in a model's text as it streams.

Hermes and Qwen write `<tool_call>{"name": …, "arguments": {…}}</tool_call>` anywhere in an answer.
Llama 3 writes `{"name": …, "parameters": {…}}` at its start, and so does a forced call. Both may
be lists. Joined, the results are the same however the text was cut.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_MARKS = (_OPEN, _CLOSE, "<|python_tag|>")
_AROUND_CALLS = re.compile(r"(?:[\s\[\],;]|" + "|".join(map(re.escape, _MARKS)) + ")*")
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallPiece:
    index: int
    # Only on a call's first piece.
    name: str | None
    arguments: str = ""


@dataclass
class Parsed:
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


@dataclass
class _Object:
    """A JSON object that is being read, and may be a call."""

    start: int
    position: int
    depth: int = 0
    in_string: bool = False
    is_escaped: bool = False
    is_call: bool = False
    # While the arguments are being read, where the part not yet given out starts.
    arguments_from: int | None = None

    def read(self, letter: str) -> None:
        self.position += 1
        if self.in_string:
            self.in_string = self.is_escaped or letter != '"'
            self.is_escaped = not self.is_escaped and letter == "\\"
        else:
            self.in_string = letter == '"'
            self.depth += (letter == "{") - (letter == "}")


class CallParser:
    """Anything that does not call one of `names` is content."""

    def __init__(self, names: Collection[str], only_a_list: bool = False) -> None:
        """With `only_a_list`, a grammar has written any calls, as one list and nothing else."""
        self.count = 0
        self._only_a_list = only_a_list
        self._names = names
        self._held = ""
        self._expects_call = True
        self._follows_call = False
        self._object: _Object | None = None
        self._out = Parsed()

    @property
    def is_within_a_call(self) -> bool:
        return self._object is not None and self._object.is_call

    def push(self, text: str, is_last: bool = False) -> Parsed:
        self._held += text
        self._out = Parsed()
        while self._advance():
            pass
        if is_last and not self._holds_only_the_end_of_a_call():
            self._give_content(len(self._held))
        return self._out

    def _advance(self) -> bool:
        """False when more text is needed."""
        if self._object is not None:
            return self._read_object(self._object)
        return self._read_opening() if self._expects_call else self._read_content()

    def _read_content(self) -> bool:
        held = self._held
        if self._only_a_list:
            self._give_content(len(held))
            return False
        start = held.find(_OPEN)
        self._expects_call = start >= 0
        if start < 0:
            maybe = held.rfind("<")
            start = maybe if maybe >= 0 and _OPEN.startswith(held[maybe:]) else len(held)
        # The space before a call belongs to it.
        self._give_content(len(held[:start].rstrip()))
        return self._expects_call

    def _read_opening(self) -> bool:
        start = self._end_of_marks()
        if any(mark.startswith(self._held[start:]) for mark in _MARKS):
            return False
        is_listed = self.count or self._held[:start].strip() == "["
        if self._held[start] == "{" and (is_listed or not self._only_a_list):
            self._object = _Object(start, start)
        else:
            self._not_a_call(start)
        return True

    def _read_object(self, it: _Object) -> bool:
        while it.position < len(self._held):
            before = it.depth
            it.read(self._held[it.position])
            if (before, it.depth) == (1, 2) and not it.is_call:
                self._try_head(it)
            elif (before, it.depth) == (2, 1):
                self._give_arguments(it)
                it.arguments_from = None
            elif it.depth == 0:
                self._end_object(it)
                return True
        self._give_arguments(it)
        return False

    def _try_head(self, it: _Object) -> None:
        head = _HEAD.fullmatch(self._held, it.start, it.position)
        if head and (name := _loaded(head[1])) in self._names:
            it.is_call, it.arguments_from = True, it.position - 1
            self._start_call(str(name))

    def _end_object(self, it: _Object) -> None:
        self._object = None
        text = self._held[it.start : it.position]
        if it.is_call or (not self._only_a_list and self._try_whole(_loaded(text))):
            self._held, self._follows_call = self._held[it.position :], True
        else:
            self._not_a_call(it.position)

    def _try_whole(self, call: object) -> bool:
        """For a call whose keys come in another order, or whose arguments are text or absent."""
        if not isinstance(call, dict) or not call.keys() <= {
            "type",
            "name",
            "arguments",
            "parameters",
        }:
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if not isinstance(name, str) or name not in self._names:
            return False
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        self._start_call(name, text)
        return True

    def _start_call(self, name: str, arguments: str = "") -> None:
        self._out.calls.append(CallPiece(self.count, name, arguments))
        self.count += 1

    def _give_arguments(self, it: _Object) -> None:
        if it.arguments_from is None or it.arguments_from == it.position:
            return
        if not self._out.calls:
            self._out.calls.append(CallPiece(self.count - 1, None))
        self._out.calls[-1].arguments += self._held[it.arguments_from : it.position]
        it.arguments_from = it.position

    def _not_a_call(self, end: int) -> None:
        self._give_content(end)
        self._expects_call = self._follows_call = False

    def _give_content(self, end: int) -> None:
        closed = self._held.find(_CLOSE, 0, self._end_of_marks()) if self._follows_call else -1
        self._out.content += self._held[0 if closed < 0 else closed + len(_CLOSE) : end]
        self._held = self._held[end:]

    def _end_of_marks(self) -> int:
        marks = _AROUND_CALLS.match(self._held)
        return marks.end() if marks else 0

    def _holds_only_the_end_of_a_call(self) -> bool:
        if self._object is not None:
            return self._object.is_call
        return self._follows_call


def _loaded(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
