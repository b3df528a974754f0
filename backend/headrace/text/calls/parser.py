"""Finds tool calls and the thought before them in a model's text as it streams.

Joined, the results are the same however the text was cut. The engine runs a parser too, to know
when a call has opened.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from string import whitespace
from typing import Literal

from headrace.text.calls.arguments import Broken, read_json, read_keyed
from headrace.text.calls.cursor import Cursor, Reading
from headrace.text.calls.formats import BLANK, CallFormat
from headrace.text.calls.syntax import Place, Syntax
from headrace.text.stream import stand_ins

# In place of each character of a special token, which content leaves out.
_HIDDEN = "\ud800"


Kind = Literal["reasoning", "content", "call"]


@dataclass
class Part:
    kind: Kind
    # Of a call, its arguments.
    text: str = ""
    # Which call. Its name comes only with its first part.
    index: int = 0
    name: str | None = None


@dataclass
class Parsed:
    parts: list[Part] = field(default_factory=list)
    # Whether there have been calls, and none was cut short or broken.
    are_calls_whole: bool = False

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "content")

    @property
    def calls(self) -> list[Part]:
        """One part for each."""
        runs = groupby((part for part in self.parts if part.kind == "call"), attrgetter("index"))
        calls = ([*run] for _, run in runs)
        return [replace(run[0], text="".join(part.text for part in run)) for run in calls]


class CallParser:
    """What neither opens the answer as a thought nor calls one of the functions is content."""

    def __init__(self, syntax: Syntax, place: Place, shows_marks: bool = False) -> None:
        self._syntax, self.place = syntax, place
        marks = [(ord(c), syntax.marks[token]) for token, c in stand_ins(syntax.marks).items()]
        self._spelled = dict(marks)
        self._hidden = {code: text if shows_marks else _HIDDEN * len(text) for code, text in marks}
        self._cursor = Cursor()
        # As long as the cursor's text, and the same but for special tokens.
        self._shown = ""
        # Blanks are held back, since those around a call belong to it.
        self._blanks: list[str] = []
        self._started = self._whole = 0
        self._follows_call = False
        # From a trigger to the end of its call, or of its list of calls.
        self.is_in_call = False
        self._has_name = False
        # For each trigger in the last push, the text from there on.
        self.openings: list[str] = []
        self._parts: list[Part] = []
        # What to leave out at the start of the next text, since it belongs to a thought's mark.
        self._margin = whitespace if self.is_reasoning else ""
        self._has_reasoned = self._has_spoken = False
        self._reading = self._read()

    @property
    def may_reason(self) -> bool:
        may_start_anew = len(self._syntax.framing) > 1
        return (self.place.is_start or may_start_anew) and self._syntax.reasoning is not None

    @property
    def is_reasoning(self) -> bool:
        return self.place.is_start and self._syntax.is_reasoning(self.place.end_of_thought)

    @property
    def held(self) -> str:
        """What may be the start of a trigger."""
        return self._cursor.text[self._cursor.at :]

    def push(self, text: str, is_last: bool = False) -> Parsed:
        """Special tokens come as their `stand_ins`."""
        cursor = self._cursor
        self._shown = self._shown[cursor.at :] + text.translate(self._hidden)
        cursor.text, cursor.at = self.held + text.translate(self._spelled), 0
        self._parts, self.openings = [], []
        next(self._reading)
        if is_last and not self._has_name:
            if not self._shown.startswith(_HIDDEN, cursor.at):  # or a header was cut short
                self._give_content(len(cursor.text))
            if self._blanks and not self._follows_call and not self.is_reasoning:
                self._parts.append(Part("content", "".join(self._blanks)))
        return Parsed(self._parts, 0 < self._started == self._whole)

    def _read(self) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        while True:
            sign = syntax.signs(self.place).search(cursor.text, cursor.at, partial=True)
            self._give_content(sign.start() if sign else len(cursor.text))
            if not sign or sign.partial:
                yield
            elif sign.lastgroup == "call":
                yield from self._read_calls(sign[0])
            elif sign.lastgroup == "header":
                cursor.at = sign.end()
                self._blanks = ["\n\n"] if self._has_spoken else self._blanks
            elif sign.lastgroup == "message":
                cursor.at, self.place = sign.end(), Place()
            elif sign.lastgroup == "thought":
                self._open_thought(dict(syntax.thoughts)[sign[0]], sign.end())
            else:
                self._close_thought(sign.end())

    def _open_thought(self, end_of_thought: str, after_mark: int) -> None:
        self.place = self.place._replace(end_of_thought=end_of_thought)
        if self.is_reasoning:
            self._cursor.at, self._margin = after_mark, whitespace
            self._blanks = ["\n\n"] * self._has_reasoned
        else:
            self._give_content(after_mark)

    def _close_thought(self, after_mark: int) -> None:
        if self.is_reasoning:
            self._cursor.at, self._margin, self._blanks = after_mark, "\n", []
        else:
            self._give_content(after_mark)
        self.place = self.place._replace(end_of_thought=None)

    def _read_calls(self, trigger: str) -> Reading[None]:
        cursor = self._cursor
        self._give_content(cursor.at + len(trigger) - len(trigger.lstrip()))
        self.openings.append(self.held)
        self.is_in_call = True
        which, head = yield from cursor.match(*self._syntax.first_heads)
        if head:
            self._blanks, self._has_name, self._follows_call = [], True, True
            with suppress(Broken):
                yield from self._read_list(self._syntax.formats[which], head[1])
        else:
            self._give_content(cursor.at + len(trigger.lstrip()))
            self.place = Place(is_start=False)
        self.is_in_call = self._has_name = False

    def _read_list(self, form: CallFormat, name: str) -> Reading[None]:
        cursor, next_head = self._cursor, self._syntax.next_heads.get(form)
        while True:
            self._parts.append(Part("call", "", self._started, name))
            self._started += 1
            if form.keyed:
                ends = "|".join(filter(None, (form.closing, form.between)))
                kinds = self._syntax.functions[name]
                yield from read_keyed(cursor, self._give_arguments, form.keyed, kinds, ends)
            else:
                yield from read_json(cursor, self._give_arguments)
            self._whole += 1
            if not next_head or not (head := (yield from cursor.match(next_head))[1]):
                break
            name = head[1]
        if form.closing:
            yield from cursor.match(BLANK * 2 + form.closing)

    def _give_arguments(self, text: str) -> None:
        if text:
            self._parts = self._parts or [Part("call", "", self._started - 1)]
            self._parts[-1].text += text

    def _give_content(self, end: int) -> None:
        cursor = self._cursor
        text, cursor.at = self._shown[cursor.at : end].replace(_HIDDEN, ""), end
        if text := text.lstrip(self._margin):
            self._margin = ""
        if said := text.rstrip():
            kind: Kind = "reasoning" if self.is_reasoning else "content"
            self._parts.append(Part(kind, "".join([*self._blanks, said])))
            self._has_reasoned |= self.is_reasoning
            self._has_spoken |= not self.is_reasoning
            self._blanks, self._follows_call = [], False
            if not self.place.end_of_thought:
                self.place = Place(is_start=False)
        if len(said) < len(text):
            self._blanks.append(text[len(said) :])
