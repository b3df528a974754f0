"""Compiles what a request lets the model call, for one model."""

import json
from dataclasses import asdict

from headrace.errors import InvalidRequestError
from headrace.text.calls.choice import GUIDE_TYPE, ToolChoice
from headrace.text.calls.constraint import CallGrammar, CallGuide, Vocabulary
from headrace.text.calls.learning import Spelling
from headrace.text.calls.syntax import Place, Syntax
from headrace.text.grammars import Grammars, cached, reason


class CallGuides:
    def __init__(self, grammars: Grammars, spelling: Spelling) -> None:
        self._grammars, self._spelling = grammars, spelling
        self.vocabulary = Vocabulary(grammars)
        self._compiled = cached(self._compile)

    def guide(
        self, choice: ToolChoice, place: Place, end_ids: frozenset[int], min_tokens: float
    ) -> CallGuide:
        """Other threads run meanwhile."""
        try:
            calls = self._compiled(GUIDE_TYPE, choice.encode())
        except (ValueError, RecursionError) as error:
            message = f"tools cannot be used: {reason(str(error))}"
            raise InvalidRequestError(message, "tools") from None
        tokenizer = self._grammars.tokenizer
        return CallGuide(
            calls.grammar,
            end_ids | tokenizer.special_token_starting(self._spelling.end_of_calls),
            min_tokens,
            lead=None,
            calls=calls,
            place=place,
            starts_free=choice.starts_free,
            allows_several=choice.allows_several,
            is_forced=choice.is_forced,
        )

    def _compile(self, form: str, encoded: str) -> CallGrammar:
        choice = ToolChoice.decode(encoded)
        syntax = Syntax.of(choice, self._spelling, self._grammars.tokenizer.special_tokens)
        source = json.dumps([encoded, [asdict(each) for each in syntax.formats]])
        grammar = self._grammars.compiled(form, source, size=len(encoded))
        return CallGrammar(self.vocabulary, syntax, grammar, self._spelling.marks)
