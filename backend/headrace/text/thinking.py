"""Lets a thought come before a constrained answer, and closes it when its budget is spent.

A set of tokens is one integer here, with a bit for each.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from headrace.text.calls.constraint import CallGuide, Vocabulary
from headrace.text.calls.syntax import Syntax
from headrace.text.constraint import GrammarGuide

# Tokens of new lines between a thought and the answer. Given no bound, they may go on for ever.
_NEWLINES = 2


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in tokens)


def _unfinished(text: str, mark: str) -> str:
    """The longest end of the text that is the start of the mark."""
    return next(mark[:n] for n in reversed(range(len(mark))) if text.endswith(mark[:n]))


class ThoughtMarks:
    """Which of a model's tokens spell the marks around its thoughts. A mark may take several."""

    def __init__(self, vocabulary: Vocabulary, syntax: Syntax) -> None:
        size, thought = vocabulary.grammars.vocab_size, syntax.thoughts[0]
        marks = {token: text for token, text in syntax.marks.items() if token < size}
        self.texts = texts = vocabulary.texts | marks
        (self.start, self.end), self.framing = thought, syntax.framing
        self.everything, self.mask_bytes = (1 << size) - 1, -(-size // 32) * 4
        self._newlines = {t: text for t, text in texts.items() if text and not text.strip("\n")}
        self.newlines = _bits(self._newlines)
        self._near = {mark: self._near_to(mark) for mark in (*thought, *self.framing)}
        self.leading, self.completing = cache(self._leading), cache(self._completing)
        self.overrunning = cache(self._overrunning)

    def first_of(self, rest: str) -> int:
        """The longest token that starts it. It is new lines, or an end of the closing mark."""
        near = self._newlines if rest.isspace() else self._near[self.end]
        fitting = sorted((len(text), t) for t, text in near.items() if rest.startswith(text))
        return _bits(token for _, token in fitting[-1:])

    def _near_to(self, mark: str) -> dict[int, str]:
        ends = tuple(mark[n:] for n in range(len(mark)))
        return {
            token: text
            for token, text in self.texts.items()
            if text.strip() and (text.lstrip() in mark or mark in text or text.startswith(ends))
        }

    def _leading(self, mark: str, held: str) -> int:
        """Those that go on with a mark, after its start `held`. Only a thought may follow it."""
        seen = ((token, (held + text).lstrip()) for token, text in self._near[mark].items())
        return _bits(
            token
            for token, text in seen
            if mark.startswith(text) or (mark == self.start and text.startswith(mark))
        )

    def _completing(self, mark: str, held: str) -> int:
        near = self._near[mark].items()
        return _bits(token for token, text in near if (held + text).lstrip().startswith(mark))

    def _overrunning(self, held: str) -> int:
        """Those that would end the thought and start the answer, unseen by its grammar."""
        near = self._near[self.end].items()
        return _bits(t for t, text in near if (held + text).partition(self.end)[2].strip("\n"))


@dataclass
class ThoughtGuide:
    marks: ThoughtMarks
    # Whether the prompt has opened the thought.
    is_open: bool
    budget: float
    answer: GrammarGuide | None
    # Whether that guide lets no text be free.
    binds: bool

    @property
    def failure(self) -> str | None:
        return self.answer.failure if self.answer else None

    @cached_property
    def ends(self) -> int:
        return _bits(self.answer.end_ids if self.answer else ())

    @property
    def framing(self) -> tuple[str, ...]:
        """After a text's header, a model would be forced into a call where it expects none."""
        is_forced = isinstance(self.answer, CallGuide) and self.answer.is_forced
        return self.marks.framing[is_forced:]

    def start(self) -> "ThoughtConstraint":
        return ThoughtConstraint(self)


class ThoughtConstraint:
    """A token may start a mark and the answer alike, so both are followed until one drops out."""

    def __init__(self, guide: ThoughtGuide) -> None:
        self._guide, self._marks = guide, guide.marks
        self._is_thinking, self._has_answered = guide.is_open, False
        self._length = self._spent = self._newlines = 0
        # The new lines that a forced closing mark still lacks before it.
        self._gap = "\n"
        self._await({self._marks.start, *guide.framing})

    def mask(self) -> bytes | None:
        if self._has_answered:
            return self._answer.mask() if self._answer else None
        marks = self._marks
        allowed = self._in_thought() if self._is_thinking else self._before_answer()
        return None if allowed == marks.everything else allowed.to_bytes(marks.mask_bytes, "little")

    def accept(self, token_id: int) -> None:
        self._length += 1
        if self._has_answered:
            if self._answer:
                self._answer.accept(token_id)
        elif self._is_thinking:
            self._spent += 1
            self._think(self._marks.texts.get(token_id, ""))
        elif self._newlines and not self._held and self._marks.newlines >> token_id & 1:
            self._newlines -= 1
        else:
            self._go_on(token_id)

    def _await(self, marks: set[str]) -> None:
        """Next comes one of these marks, or the answer from its start."""
        answer = self._guide.answer
        self._awaited, self._held = marks, ""
        self._answer = answer.start(self._length) if answer else None
        self._for_answer: int | None = None

    def _answers_tokens(self) -> int:
        if self._for_answer is None:
            mask = self._answer.mask() if self._answer else None
            everything = self._marks.everything
            self._for_answer = everything & (-1 if mask is None else int.from_bytes(mask, "little"))
        return self._for_answer

    def _before_answer(self) -> int:
        marks, held, allowed = self._marks, self._held, self._answers_tokens()
        if marks.start not in self._awaited and marks.start.startswith(held):
            allowed &= ~marks.completing(marks.start, held)
        for mark in self._awaited:
            allowed |= marks.leading(mark, held) if mark.startswith(held) else 0
        return allowed | (marks.newlines if self._newlines and not held else 0)

    def _in_thought(self) -> int:
        guide, marks = self._guide, self._marks
        if self._spent >= guide.budget:
            return marks.first_of(self._gap or marks.end.removeprefix(self._held))
        if not guide.answer:
            return marks.everything
        may_end = not guide.binds and self._length >= guide.answer.min_tokens
        return marks.everything & ~marks.overrunning(self._held) & ~(0 if may_end else guide.ends)

    def _go_on(self, token_id: int) -> None:
        marks = self._marks
        seen = (self._held + marks.texts.get(token_id, "")).lstrip()
        if mark := next(filter(seen.startswith, self._awaited), None):
            self._await(self._awaited - {mark})
            if mark == marks.start:
                self._is_thinking, self._gap = True, "\n\n"
                self._think(seen.removeprefix(mark))
            return
        fits = self._answers_tokens() >> token_id & 1
        if fits and self._answer:
            self._answer.accept(token_id)
        self._for_answer, self._held = None if fits else 0, seen
        self._has_answered = not any(m.startswith(seen) for m in (marks.start, *self._awaited))

    def _think(self, text: str) -> None:
        guide, marks, seen = self._guide, self._marks, self._held + text
        if marks.end not in seen:
            self._held = _unfinished(seen, marks.end)
            self._note_gap(text)
            return
        self._is_thinking, self._newlines = False, _NEWLINES
        may_think_again = not guide.binds and self._spent < guide.budget
        self._await({*guide.framing, *[marks.start] * may_think_again})
        self._has_answered = bool(seen.partition(marks.end)[2].strip())

    def _note_gap(self, text: str) -> None:
        """Models have learned the mark on a line of its own, and think on past any other."""
        if not text.strip("\n"):
            self._gap = self._gap[len(text) :]
        elif self._spent <= self._guide.budget:
            is_closing = text.endswith("\n") or len(self._held) > 1
            self._gap = "" if is_closing else "\n"
