"""Follows one sequence through a grammar, and says which tokens may come next."""

import time
from dataclasses import dataclass, field

from headrace.text.grammars import Grammar, reason

# Every stream waits while a mask is made. This is many times what a walk through a vocabulary of
# this size takes, and a grammar may save up for some masks that are slower still.
_SECONDS_A_MASK, _USUAL_VOCABULARY = 0.01, 50_000
_MOST_SAVED_SECONDS = 2.0


@dataclass
class GrammarGuide:
    """What the sequences of one request share.

    End tokens are allowed only where the text is complete. Before `min_tokens` they are allowed
    only if nothing else is, so the grammar has the last word.
    """

    grammar: Grammar
    end_ids: frozenset[int]
    min_tokens: float
    # A token to put before the text, which adds nothing to it.
    lead: int | None
    failure: str | None = field(default=None, init=False)
    _saved_seconds: float = field(default=_MOST_SAVED_SECONDS, init=False)

    def start(self, after_tokens: int = 0) -> "GrammarConstraint":
        """Tokens that came before the text count toward `min_tokens`."""
        return GrammarConstraint(self, after_tokens)

    def charge(self, seconds: float) -> None:
        """For one mask."""
        earned = _SECONDS_A_MASK * max(1, self.grammar.vocab_size / _USUAL_VOCABULARY)
        saved = self._saved_seconds + earned - seconds
        self._saved_seconds = min(saved, _MOST_SAVED_SECONDS)
        if saved < 0:
            self.fail(f"it takes over {earned * 1000:.0f} ms a token to follow")

    def fail(self, why: str) -> None:
        self.failure = f"the grammar failed midway: {why}; make it simpler or less ambiguous"


class GrammarConstraint:
    def __init__(self, guide: GrammarGuide, after_tokens: int) -> None:
        self._guide, self._min_tokens = guide, guide.min_tokens - after_tokens
        self._lead = guide.lead
        self._matcher = guide.grammar.matcher.deep_copy()
        self._length = 0
        self._ended = False

    def mask(self) -> bytes | None:
        """A bit for each token, lowest first, in whole 32-bit words. All clear after a failure."""
        guide, grammar, matcher = self._guide, self._guide.grammar, self._matcher
        size = -(-grammar.vocab_size // 32) * 4
        if guide.failure:
            return bytes(size)
        if self._lead is not None:
            return (1 << self._lead).to_bytes(size, "little")
        start = time.thread_time()  # which a busy machine does not inflate
        bits = self._allowed()
        guide.charge(time.thread_time() - start)
        if matcher.is_error():
            guide.fail(reason(matcher.get_error()))
            return bytes(size)
        complete = bits[grammar.end_mark >> 3] >> (grammar.end_mark & 7) & 1
        unknown_to_model = range(grammar.vocab_size, grammar.end_mark)
        for token in (grammar.end_mark, *guide.end_ids, *unknown_to_model):
            bits[token >> 3] &= ~(1 << (token & 7))
        if complete and (self._length >= self._min_tokens or bits.count(0) == len(bits)):
            for token in guide.end_ids:
                bits[token >> 3] |= 1 << (token & 7)
        return bytes(bits[:size])

    def accept(self, token_id: int) -> None:
        # An engine that runs a step ahead samples once more after the end.
        self._ended |= token_id in self._guide.end_ids
        if self._lead is not None:
            self._lead = None
        elif not self._ended:
            self._consume(token_id)
            self._length += 1

    def _allowed(self) -> bytearray:
        is_first = not self._length
        return bytearray(
            self._guide.grammar.first_mask if is_first else self._matcher.compute_bitmask()
        )

    def _consume(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
