"""Finds tool calls in a model's text as it streams.

Joined, the results are the same however the text was cut. The engine runs a parser too, to know
when a call has opened.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from headrace.text.calls.arguments import Broken, read_json, read_keyed
from headrace.text.calls.cursor import Cursor, Reading
from headrace.text.calls.formats import BLANK, CallFormat
from headrace.text.calls.syntax import Place, Syntax
from headrace.text.stream import stand_ins

# In place of each character of a special token, which content leaves out.
_HIDDEN = "\ud800"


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
    # Whether there have been calls, and none was cut short or broken.
    are_calls_whole: bool = False

    def encode(self) -> str:
        return json.dumps(self, default=lambda record: list(vars(record).values()))

    @classmethod
    def decode(cls, text: str) -> "Parsed":
        content, calls, are_whole = json.loads(text)
        return cls(content, [CallPiece(*each) for each in calls], are_whole)


class CallParser:
    """Anything that does not call one of the syntax's functions is content."""

    def __init__(self, syntax: Syntax, place: Place) -> None:
        self._syntax, self.place = syntax, place
        marks = [(ord(c), syntax.marks[token]) for token, c in stand_ins(syntax.marks).items()]
        self._spelled = dict(marks)
        self._hidden = {code: _HIDDEN * len(text) for code, text in marks}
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
        self._content: list[str] = []
        self._calls: list[CallPiece] = []
        self._reading = self._read()

    @property
    def held(self) -> str:
        """What may be the start of a trigger."""
        return self._cursor.text[self._cursor.at :]

    def push(self, text: str, is_last: bool = False) -> Parsed:
        """Special tokens come as their `stand_ins`."""
        cursor = self._cursor
        self._shown = self._shown[cursor.at :] + text.translate(self._hidden)
        cursor.text, cursor.at = self.held + text.translate(self._spelled), 0
        self._content, self._calls, self.openings = [], [], []
        next(self._reading)
        if is_last and not self._has_name:
            self._give_content(len(cursor.text))
            self._content += [] if self._follows_call else self._blanks
        return Parsed("".join(self._content), self._calls, 0 < self._started == self._whole)

    def _read(self) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        while True:
            sign = syntax.signs(self.place).search(cursor.text, cursor.at, partial=True)
            self._give_content(sign.start() if sign else len(cursor.text))
            if not sign or sign.partial:
                yield
            elif sign.lastgroup == "call":
                yield from self._read_calls(sign[0])
            elif sign.lastgroup == "framing":
                cursor.at = sign.end()
            else:
                self.place = self.place._replace(end_of_thought=sign[0])
                self._give_content(sign.end())
                self.place = self.place._replace(end_of_thought=None)
                if sign.lastgroup == "thought":
                    self.place = self.place._replace(end_of_thought=dict(syntax.thoughts)[sign[0]])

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
            self._calls.append(CallPiece(self._started, name))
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
            self._calls = self._calls or [CallPiece(self._started - 1, None)]
            self._calls[-1].arguments += text

    def _give_content(self, end: int) -> None:
        cursor = self._cursor
        text, cursor.at = self._shown[cursor.at : end].replace(_HIDDEN, ""), end
        if said := text.rstrip():
            self._content += [*self._blanks, said]
            self._blanks, self._follows_call = [], False
            if not self.place.end_of_thought:
                self.place = Place(is_start=False)
        if len(said) < len(text):
            self._blanks.append(text[len(said) :])
