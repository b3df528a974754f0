"""Leaves a sequence free until it opens a call, and holds it to the grammar from there."""

import codecs
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from llguidance import LLMatcher

from headrace.text.calls.parser import CallParser
from headrace.text.calls.syntax import Place, Syntax
from headrace.text.constraint import GrammarConstraint, GrammarGuide
from headrace.text.grammars import Grammar, Grammars
from headrace.text.stream import stand_ins

_CACHED_STATES = 256


class Vocabulary:
    """The model's tokens as text."""

    def __init__(self, grammars: Grammars) -> None:
        self.grammars, tokenizer = grammars, grammars.tokenizer
        self.texts: dict[int, str] = {}
        # By the first letter and then the first two, since half of all tokens start with a space.
        self._by_start: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for token in filter(tokenizer.has_text, range(grammars.vocab_size)):
            text = self.texts[token] = tokenizer.token_bytes(token).decode(errors="replace")
            self._by_start[text[:1]].setdefault(text[:2], []).append(token)

    def starting(self, fits: Callable[[str], object]) -> Iterator[int]:
        """The tokens whose first letters fit."""
        for letter in filter(fits, self._by_start):
            for pair in filter(fits, self._by_start[letter]):
                yield from self._by_start[letter][pair]


class CallGrammar:
    """What requests with the same tools share."""

    def __init__(
        self, vocabulary: Vocabulary, syntax: Syntax, grammar: Grammar, marks: str
    ) -> None:
        self.vocabulary, self.syntax, self.grammar = vocabulary, syntax, grammar
        grammars = vocabulary.grammars
        # llguidance lets no special token match a text, so these go to it letter by letter.
        self.spelled_marks = {
            token: grammars.tokens.greedy_tokenize(text)
            for token, text in grammars.tokenizer.added_tokens.items()
            if text in marks
            and token < grammar.vocab_size
            and grammars.tokens.is_special_token(token)
        }
        self.bad_openers = lru_cache(_CACHED_STATES)(self._bad_openers)
        # Now, since it goes through the whole vocabulary.
        signs = syntax.signs(Place())
        self._with_signs = [token for token, text in vocabulary.texts.items() if signs.search(text)]

    def matcher_after(self, text: str) -> LLMatcher | None:
        """None if no call starts so."""
        matcher = self.grammar.matcher.deep_copy()
        tokens = self.vocabulary.grammars.tokens.greedy_tokenize(text)
        return matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None

    def _bad_openers(self, place: Place, held: str) -> frozenset[int]:
        """The tokens that would open a call, and go on with what no call does."""
        signs, vocabulary = self.syntax.signs(place), self.vocabulary
        suspects = list(self._with_signs)
        if held.strip():
            near = vocabulary.starting(lambda start: signs.match(held + start, partial=True))
            suspects += [t for t in near if signs.match(held + vocabulary.texts[t])]
        return frozenset(t for t in suspects if self._breaks(place, held + vocabulary.texts[t]))

    def _breaks(self, place: Place, text: str) -> bool:
        parser = CallParser(self.syntax, place)
        parser.push(text)
        return any("\ufffd" in each or not self.matcher_after(each) for each in parser.openings)


@dataclass
class CallGuide(GrammarGuide):
    calls: CallGrammar = field(kw_only=True)
    place: Place = field(kw_only=True)
    starts_free: bool = field(kw_only=True)
    allows_several: bool = field(kw_only=True)
    is_forced: bool = field(kw_only=True)

    def start(self, after_tokens: int = 0) -> "CallConstraint":
        return CallConstraint(self, after_tokens)


class CallConstraint(GrammarConstraint):
    def __init__(self, guide: CallGuide, after_tokens: int) -> None:
        super().__init__(guide, after_tokens)
        self._calls, self._is_bound = guide.calls, not guide.starts_free
        self._returns_to_text = guide.starts_free and guide.allows_several
        self._parser = CallParser(guide.calls.syntax, guide.place)
        self._stand_ins = stand_ins(guide.calls.syntax.marks)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def mask(self) -> bytes | None:
        if self._is_bound:
            return super().mask()
        banned = self._calls.bad_openers(self._parser.place, self._parser.held)
        if self._length < self._min_tokens:
            banned |= self._guide.end_ids
        if not banned:
            return None
        bits = bytearray(b"\xff" * -(-self._guide.grammar.vocab_size // 8))
        for token in banned:
            bits[token >> 3] &= ~(1 << (token & 7))
        return bytes(bits)

    def _allowed(self) -> bytearray:
        bits = super()._allowed()
        for token, letters in self._calls.spelled_marks.items():
            if self._matcher.validate_tokens(letters) == len(letters):
                bits[token >> 3] |= 1 << (token & 7)
        return bits

    def _consume(self, token_id: int) -> None:
        if self._is_bound:
            self._matcher.consume_tokens(self._calls.spelled_marks.get(token_id, [token_id]))
            if not self._returns_to_text:
                return
        parser, tokenizer = self._parser, self._calls.vocabulary.grammars.tokenizer
        raw = tokenizer.token_bytes(token_id) if tokenizer.has_text(token_id) else b""
        parser.push(self._decoder.decode(raw) + self._stand_ins.get(token_id, ""))
        if parser.openings and (matcher := self._calls.matcher_after(parser.openings[-1])):
            self._matcher, self._is_bound = matcher, True
        if self._returns_to_text and not parser.is_in_call:
            self._is_bound = False
