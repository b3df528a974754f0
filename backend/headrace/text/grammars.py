"""Compiles what a request says about its answer's form, with llguidance."""

import json
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from headrace.errors import InvalidRequestError, brief, first_line
from headrace.sampling_params import StructuredOutputsParams
from headrace.text.grammar_trial import definition_of, tried
from headrace.text.incremental import CONTEXT_TOKENS
from headrace.text.json_schemas import schema_grammar
from headrace.text.tokenizer import Tokenizer

_END_MARK = "<|headrace: end of text|>"
# A compiled grammar takes about a hundred times its text, so few large ones are kept.
_CACHED_GRAMMARS, _CACHED_LARGE_GRAMMARS, _LARGE_LENGTH = 32, 2, 2**16
_Compiled = TypeVar("_Compiled")
_HARMLESS_LENGTH = 4096
_LONGEST_REASON = 400
# Ten times llguidance's own, which a pattern such as .{1,500} in a call's raw text would use up.
_LEXER_FUEL = 2_000_000
# Classes of tokens that llguidance can allow at once, with no walk through them: blanks, and a JSON
# string's text by length. Its own have few lengths, which is slow near the end of a bounded string.
_STRING_TEXT = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[ \n\r\t]+",
    *(f"{_STRING_TEXT}{{1,{most}}}" for most in (2, 4, 6, 8, 10, 13, 16, 30)),
    f"{_STRING_TEXT}+",
]


@dataclass(frozen=True)
class Grammar:
    # At the start of the text. It is only ever copied, so requests may share it.
    matcher: LLMatcher
    first_mask: bytes
    # What the matcher takes for the end of the text: an id beyond the tokenizer's.
    end_mark: int
    vocab_size: int


def cached(compile: Callable[[str, str], _Compiled]) -> Callable[[str, str], _Compiled]:
    """`compile` takes a grammar's form and its text."""
    small, large = (lru_cache(most)(compile) for most in (_CACHED_GRAMMARS, _CACHED_LARGE_GRAMMARS))
    return lambda form, text: (large if len(text) > _LARGE_LENGTH else small)(form, text)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        # Which tokens end a text differs by request, so the matchers get one of their own.
        marked = copy(tokenizer.backend)
        marked.add_special_tokens([_END_MARK])
        self._end_mark = marked.token_to_id(_END_MARK)
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        try:
            size = max(vocab_size, self._end_mark + 1)
            self.tokens = LLTokenizer(marked.to_str(), size, self._end_mark, _SLICES)
        except ValueError as error:
            raise InvalidRequestError(
                f"structured output cannot work with this model's tokenizer: {first_line(error)}"
            ) from error
        self._cached = cached(lambda form, text: self.compiled(form, text, len(text)))

    def compile(self, structure: StructuredOutputsParams) -> Grammar:
        """Other threads run meanwhile."""
        name, value = next(f for f in vars(structure).items() if f[1] not in (None, False))
        try:
            return self._cached(*_source(name, value))
        except (ValueError, RecursionError) as error:
            what = "JSON schema" if name == "json" else name
            raise InvalidRequestError(
                f"the {what} {brief(value)} cannot be used: {reason(str(error))}"
            ) from None

    def lead_after(self, prompt: Sequence[int]) -> int | None:
        """SentencePiece drops a text's first space, so an answer that opens one needs a spare."""
        if any(map(self.tokenizer.has_text, prompt[-CONTEXT_TOKENS:])):
            return None
        space: int | None = self.tokenizer.backend.token_to_id("▁")
        return space if space is not None and not self.tokenizer.decode([space]) else None

    def compiled(self, form: str, text: str, size: int) -> Grammar:
        """`size` is how much of the text is the user's. Raises ValueError."""
        definition = (tried if size > _HARMLESS_LENGTH else definition_of)(form, text)
        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        matcher = LLMatcher(self.tokens, definition, log_level=0, limits=limits)
        # Some faults show only in the first mask, which is also the slowest.
        first_mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return Grammar(matcher, first_mask, self._end_mark, self.vocab_size)


def _source(name: str, value: Any) -> tuple[str, str]:
    if name == "choice":
        # One terminal. As branches of a rule, a few thousand would outgrow the parser midway.
        return "lark", "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value))
    if name == "regex":
        return "regex", regex_to_lark(value, "d")  # or \d would be a digit of any script
    if name == "grammar":
        return "grammar", value
    return "llguidance", schema_grammar(value if name == "json" else {"type": "object"})


def reason(message: str) -> str:
    """One short line from an error of llguidance's, which may quote the whole grammar."""
    if message.startswith("NoExtension"):
        return "no text fits it"
    lines = (line.strip() for line in message.removesuffix("<non-verbose/>").splitlines())
    # Left out: the numbered lines of source, and the marks under them.
    text = " ".join(line for line in lines if line.strip("^") and not _is_source(line))
    half = _LONGEST_REASON // 2
    return text if len(text) <= _LONGEST_REASON else f"{text[:half]} ... {text[-half:]}"


def _is_source(line: str) -> bool:
    return line.partition(" |")[0].isdigit()
