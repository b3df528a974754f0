"""All that it takes to find the thought and one request's calls in an answer."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import regex
from pydantic import TypeAdapter

from headrace.text.calls.choice import ToolChoice
from headrace.text.calls.formats import BLANK, JSON_LIST, CallFormat, escaped, joined
from headrace.text.calls.learning import Spelling
from headrace.text.calls.schemas import Parameters

_CACHED_SYNTAXES = 32
# Where nothing else ends a name, the next character must show that it is whole.
_END_OF_NAME = r"(?=[^\w.-])"


class Place(NamedTuple):
    """Where an answer stands, outside its calls."""

    # What closes the thought that it is in.
    end_of_thought: str | None = None
    # Whether nothing but thoughts and blanks has come yet, in this message of the answer.
    is_start: bool = True
    # Whether the prompt has closed a thought, as templates do to switch thinking off.
    has_thought: bool = False


@dataclass(frozen=True)
class Syntax:
    """Plain data, which the engine sends to the detokenizer."""

    formats: tuple[CallFormat, ...]
    thoughts: tuple[tuple[str, str], ...]
    framing: tuple[str, ...]
    headers: str
    # By function and parameter, the JSON types of its values, where a raw text leaves that open.
    functions: dict[str, dict[str, list[str]]]
    # The special tokens in all of the above, and their spellings.
    marks: dict[int, str]
    # Whether the template shows the first of `thoughts`, which is then told apart from content.
    shows_thought: bool

    @classmethod
    def of(
        cls, choice: ToolChoice | None, spelling: Spelling, special_tokens: dict[int, str]
    ) -> "Syntax":
        formats = spelling.formats if choice else ()
        if choice and not choice.starts_free:
            own = formats[0]
            if choice.answer is not None and not own.trigger:
                own = JSON_LIST  # or an answer could pass for a call
            formats = (replace(own, only_at_start=True),)
        has_raw_text = any(form.keyed and form.keyed.has_raw_text for form in formats)
        functions = {
            f.name: Parameters(f.parameters).kinds() if has_raw_text else {}
            for f in (choice.functions if choice else ())
        }
        marks = {token: text for token, text in special_tokens.items() if text in spelling.marks}
        framing = spelling.framing, spelling.headers
        return cls(formats, spelling.thoughts, *framing, functions, marks, spelling.shows_thought)

    @staticmethod
    @lru_cache(_CACHED_SYNTAXES)
    def decode(text: str) -> "Syntax":
        return _CODEC.validate_json(text)

    @cached_property
    def encoded(self) -> str:
        return _CODEC.dump_json(self).decode()

    @property
    def reasoning(self) -> tuple[str, str] | None:
        return self.thoughts[0] if self.shows_thought else None

    def is_reasoning(self, end_of_thought: str | None) -> bool:
        return self.shows_thought and end_of_thought == self.thoughts[0][1]

    def may_reason(self, place: Place) -> bool:
        return self.shows_thought and place.is_start and not place.has_thought

    def place_after(self, prompt_end: str) -> Place:
        """A template may open a thought itself, or close one."""
        if not self.reasoning:
            return Place()
        (start, end), said = self.reasoning, prompt_end.rstrip()
        return Place(end if said.endswith(start) else None, has_thought=said.endswith(end))

    def place_within(self, prompt_end: str, begun: int) -> Place:
        """After so many characters of an answer, which the request has given."""
        start, end = self.thoughts[0]
        # The template may have opened the thought just before them.
        said = prompt_end[-(begun + len(start + "\n")) :]
        is_open = self.shows_thought and said.rfind(start) > said.rfind(end)
        return Place(end) if is_open else Place(is_start=False)

    @cached_property
    def first_heads(self) -> list[Any]:
        """For each format, up to a call's arguments. The one group is the name."""
        return [regex.compile(self._head(form.opening, form)) for form in self.formats]

    @cached_property
    def next_heads(self) -> dict[CallFormat, Any]:
        listed = (form for form in self.formats if form.between is not None)
        return {
            form: regex.compile(BLANK + self._head(form.between or "", form)) for form in listed
        }

    def signs(self, place: Place) -> Any:
        """Finds what ends the free text next. The match's last group says what that is."""
        if place.end_of_thought:
            return regex.compile(f"(?P<end_of_thought>{escaped(place.end_of_thought)})")
        return self._signs[place.is_start]

    @cached_property
    def _signs(self) -> dict[bool, Any]:
        end = f"(?:{escaped(self.thoughts[0][1])})?"  # it ends any other message too

        def signs(is_start: bool) -> Any:
            triggers = [
                r"\G\s*" * form.only_at_start
                + (form.trigger or self._head(form.opening, form, "?:"))
                for form in self.formats
                if is_start or not form.only_at_start
            ]
            groups = {
                "call": dict.fromkeys(triggers),
                "thought": [escaped(start) for start, _ in self.thoughts],
                "header": [self.headers] * bool(self.headers),
                "message": [end + escaped(start) for start in self.framing[1:]],
            }
            found = (f"(?P<{name}>{'|'.join(each)})" for name, each in groups.items() if each)
            return regex.compile("|".join(found) or "(?!)")

        return {is_start: signs(is_start) for is_start in (False, True)}

    def _head(self, before: str, form: CallFormat, group: str = "") -> str:
        names = "|".join(map(escaped, sorted(self.functions, key=len, reverse=True)))
        return joined(f"{before}({group}{names})", form.middle) + _END_OF_NAME * (not form.middle)


_CODEC = TypeAdapter(Syntax)
