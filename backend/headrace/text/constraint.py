"""Follows one sequence through a grammar, and says which tokens may come next."""

import logging

from headrace.text.grammars import Grammar, reason

_log = logging.getLogger(__name__)


class GrammarConstraint:
    """End tokens are allowed only where the text is complete.

    Before `min_tokens` they are allowed only if nothing else is, so the grammar has the last word.
    `lead` is a token to put before the text, which adds nothing to it.
    """

    def __init__(
        self, grammar: Grammar, end_ids: frozenset[int], min_tokens: float, lead: int | None
    ) -> None:
        self._lead = lead
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._end_ids = end_ids
        self._min_tokens = min_tokens
        self._length = 0
        self._ended = False

    def mask(self) -> bytes:
        """A bit for each token, lowest first, in whole 32-bit words. All clear after a failure."""
        grammar, matcher = self._grammar, self._matcher
        size = -(-grammar.vocab_size // 32) * 4
        if self._lead is not None:
            return (1 << self._lead).to_bytes(size, "little")
        bits = bytearray(matcher.compute_bitmask() if self._length else grammar.first_mask)
        if matcher.is_error():
            _log.warning("Warning: a grammar failed midway: %s", reason(matcher.get_error()))
            return bytes(size)
        complete = bits[grammar.end_mark >> 3] >> (grammar.end_mark & 7) & 1
        unknown_to_model = range(grammar.vocab_size, grammar.end_mark)
        for token in (grammar.end_mark, *self._end_ids, *unknown_to_model):
            bits[token >> 3] &= ~(1 << (token & 7))
        if complete and (self._length >= self._min_tokens or bits.count(0) == len(bits)):
            for token in self._end_ids:
                bits[token >> 3] |= 1 << (token & 7)
        return bytes(bits[:size])

    def accept(self, token_id: int) -> None:
        # An engine that runs a step ahead samples once more after the end.
        self._ended |= token_id in self._end_ids
        if self._lead is not None:
            self._lead = None
        elif not self._ended:
            self._matcher.consume_token(token_id)
            self._length += 1
