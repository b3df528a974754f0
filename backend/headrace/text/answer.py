"""Reads one sequence's tokens as an answer in parts: thought, content and calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.text.calls.parser import CallParser, Parsed, Part
from headrace.text.stream import TextStream


@dataclass
class AnswerPiece(Parsed):
    """What the detokenizer tells the gateway in place of a text."""

    # So far. The marks around a thought do not count.
    reasoning_tokens: int = 0
    stop_string: str | None = None
    cached_tokens: int = 0

    def encode(self) -> str:
        return json.dumps(self, default=lambda record: list(vars(record).values()))

    @classmethod
    def decode(cls, text: str) -> "AnswerPiece":
        parts, *others = json.loads(text)
        return cls([Part(*part) for part in parts], *others)


class AnswerReader:
    def __init__(self, stream: TextStream, parser: CallParser | None) -> None:
        """With no parser, all is content."""
        self._stream, self._parser = stream, parser
        self._tokens_in_thought = self._reasoning_tokens = 0

    def read(
        self, token_ids: Sequence[int], is_last: bool, stopped_by: int | str | None = None
    ) -> AnswerPiece:
        stream, parser, taken = self._stream, self._parser, 0
        parts: list[Part] = []
        # One by one while a thought may come, so that its count does not depend on the grouping.
        while parser and parser.may_reason and taken < len(token_ids) - is_last:
            parts += self._counted(parser, stream.push(token_ids[taken]), False).parts
            taken += 1
        rest = token_ids[taken:]
        text = stream.finish(rest, stopped_by) if is_last else stream.extend(rest)
        if not parser:
            parsed = Parsed([Part("content", text)] if text else [])
        else:
            parsed = self._counted(parser, text, True) if is_last else parser.push(text)
        return AnswerPiece(
            parts + parsed.parts, parsed.are_calls_whole, self._reasoning_tokens, stream.stopped_by
        )

    def _counted(self, parser: CallParser, text: str, is_last: bool) -> Parsed:
        was_reasoning, parsed = parser.is_reasoning, parser.push(text, is_last)
        self._tokens_in_thought += bool(was_reasoning or parsed.reasoning)
        if parsed.reasoning:
            self._reasoning_tokens = self._tokens_in_thought
        return parsed
