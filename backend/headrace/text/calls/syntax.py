"""All that it takes to find one request's calls in an answer."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import regex
from pydantic import TypeAdapter

from headrace.text.calls.choice import ToolChoice
from headrace.text.calls.formats import BLANK, JSON_LIST, CallFormat, escaped, joined, optional
from headrace.text.calls.learning import Spelling
from headrace.text.calls.schemas import Parameters

_CACHED_SYNTAXES = 32
# Where nothing else ends a name, the next character must show that it is whole.
_END_OF_NAME = r"(?=[^\w.-])"


class Place(NamedTuple):
    """Where an answer stands, outside its calls."""

    # What closes the thought that it is in.
    end_of_thought: str | None = None
    # Whether nothing but thoughts and blanks has come yet.
    is_start: bool = True


@dataclass(frozen=True)
class Syntax:
    """Plain data, which the engine sends to the detokenizer."""

    formats: tuple[CallFormat, ...]
    thoughts: tuple[tuple[str, str], ...]
    framing: tuple[str, ...]
    # By function and parameter, the JSON types of its values, where a raw text leaves that open.
    functions: dict[str, dict[str, list[str]]]
    # The special tokens in all of the above, and their spellings.
    marks: dict[int, str]

    @classmethod
    def of(cls, choice: ToolChoice, spelling: Spelling, special_tokens: dict[int, str]) -> "Syntax":
        formats, thoughts, framing = spelling.formats, spelling.thoughts, spelling.framing
        if not choice.starts_free:
            own = formats[0]
            if choice.answer is not None and not own.trigger:
                own = JSON_LIST  # or an answer could pass for a call
            # The grammar binds from the first token, so a thought that the prompt opened is empty.
            before = optional("(?:" + "|".join(escaped(end) for _, end in thoughts) + ")")
            trigger = own.trigger and before + own.trigger
            own = replace(own, opening=before + own.opening, trigger=trigger, only_at_start=True)
            formats, thoughts, framing = (own,), (), ()
        has_raw_text = any(form.keyed and form.keyed.has_raw_text for form in formats)
        functions = {
            f.name: Parameters(f.parameters).kinds() if has_raw_text else {}
            for f in choice.functions
        }
        marks = {token: text for token, text in special_tokens.items() if text in spelling.marks}
        return cls(formats, thoughts, framing, functions, marks)

    @staticmethod
    @lru_cache(_CACHED_SYNTAXES)
    def decode(text: str) -> "Syntax":
        return _CODEC.validate_json(text)

    @cached_property
    def encoded(self) -> str:
        return _CODEC.dump_json(self).decode()

    def place_after(self, prompt_end: str) -> Place:
        """A template may open a thought itself."""
        ends = (end for start, end in self.thoughts if prompt_end.rstrip().endswith(start))
        return Place(next(ends, None))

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
                "framing": list(map(escaped, self.framing)),
            }
            found = (f"(?P<{name}>{'|'.join(each)})" for name, each in groups.items() if each)
            return regex.compile("|".join(found) or "(?!)")

        return {is_start: signs(is_start) for is_start in (False, True)}

    def _head(self, before: str, form: CallFormat, group: str = "") -> str:
        names = "|".join(map(escaped, sorted(self.functions, key=len, reverse=True)))
        return joined(f"{before}({group}{names})", form.middle) + _END_OF_NAME * (not form.middle)


_CODEC = TypeAdapter(Syntax)
