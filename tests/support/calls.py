"""Plays a model's part against the constraint and the parser of tool calls."""

import json
import math
import random
from dataclasses import replace
from functools import cached_property

import numpy as np

from headrace.sampling_params import StructuredOutputsParams
from headrace.text.answer import AnswerPiece, AnswerReader
from headrace.text.calls.choice import ToolChoice
from headrace.text.calls.guides import CallGuides
from headrace.text.calls.learning import learn_spelling
from headrace.text.calls.parser import CallParser
from headrace.text.calls.syntax import Syntax
from headrace.text.constraint import GrammarGuide
from headrace.text.conversation.probes import TOOL, find_renderer
from headrace.text.grammars import Grammars
from headrace.text.stream import TextStream
from headrace.text.thinking import ThoughtGuide, ThoughtMarks

END = 0


class Caller:
    def __init__(self, tokenizer):
        self.tokenizer, self.size = tokenizer, tokenizer.backend.get_vocab_size()
        self.renderer = find_renderer(tokenizer.pretrained, [TOOL])
        self.spelling = learn_spelling(self.renderer)
        self.syntax = Syntax.of(None, self.spelling, tokenizer.special_tokens)
        self._guides = CallGuides(Grammars(tokenizer, self.size), self.spelling)
        texts = [tokenizer.piece(token) for token in range(self.size)]
        # Toward what closes a string or a call, so that a walk comes to an end.
        self._weights = np.array(
            [1 + 3000 * (len(t) < 3 and not t.isalnum()) for t in texts], float
        )
        self._weights[[t for t, text in tokenizer.added_tokens.items() if "end" not in text]] = 3e4

    def guide(self, functions, prompt="", **fields):
        choice, place = ToolChoice(functions, **fields), self.syntax.place_after(prompt)
        return self._guides.guide(choice, place, frozenset({END}), 0)

    def structure(self, **form):
        grammar = self._guides.vocabulary.grammars.compile(StructuredOutputsParams(**form))
        return GrammarGuide(grammar, frozenset({END}), 0, None)

    def after_thought(self, guide, is_open=False, budget=math.inf, binds=True):
        return ThoughtGuide(self._marks, is_open, budget, guide, binds)

    @cached_property
    def _marks(self):
        return ThoughtMarks(self._guides.vocabulary, self.syntax)

    def allowed(self, constraint):
        mask = constraint.mask()
        if mask is None:
            return np.ones(self.size, bool)
        return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: self.size] > 0

    def follow(self, guide, text):
        """The constraint after that text, or None if it bans a part of it."""
        constraint = guide.start()
        for token in self.tokenizer.encode(text) if isinstance(text, str) else text:
            if not self.allowed(constraint)[token]:
                return None
            constraint.accept(token)
        return constraint

    def accepts(self, guide, text):
        constraint = self.follow(guide, text)
        return bool(constraint and self.allowed(constraint)[END])

    def wander(self, guide, start, seed):
        """Random tokens after `start`, until the answer may end."""
        constraint, ids = self.follow(guide, start), self.tokenizer.encode(start)
        rng, endings = np.random.default_rng(seed), self._endings(guide)
        while not (allowed := self.allowed(constraint))[END]:
            assert allowed.any() and len(ids) < 3000, self.tokenizer.backend.decode(ids, False)
            weights = np.cumsum(self._weights * allowed)
            run = [int(np.searchsorted(weights, rng.random() * weights[-1]))]
            run = endings[rng.integers(len(endings))] if rng.random() < 0.2 else run
            for token in run:
                if not self.allowed(constraint)[token] or self.allowed(constraint)[END]:
                    break
                constraint.accept(token)
                ids.append(token)
        return ids

    def read(self, guide, answer, seed=0):
        """Content, calls and whether they are whole."""
        whole = self.parts(guide.calls.syntax, guide.place, answer, seed)
        return whole.content, [(c.name, c.text) for c in whole.calls], whole.are_calls_whole

    def parts(self, syntax, place, answer, seed=0):
        """All pieces as one. That must not depend on how the answer is cut."""
        ids = self.tokenizer.encode(answer) if isinstance(answer, str) else answer
        some = sorted(random.Random(seed).choices(range(len(ids) + 1), k=3))
        all_cuts = ([], [cut for cut in some if cut < len(ids)], range(len(ids)))
        whole, *others = (self._read(syntax, place, ids, cuts) for cuts in all_cuts)
        assert others == [whole] * 2
        return whole

    def _endings(self, guide):
        keyed = guide.calls.syntax.formats[0].keyed
        texts = [keyed.after_text.rstrip(), keyed.quote] if keyed else ['"']
        return [self.tokenizer.encode(text) for text in texts]

    def _read(self, syntax, place, ids, cuts):
        syntax = syntax.decode(syntax.encoded)
        stream = TextStream(self.tokenizer, [], shown=list(syntax.marks))
        reader, parts, start = AnswerReader(stream, CallParser(syntax, place)), [], 0
        for end in (*cuts, None):
            piece, start = (
                AnswerPiece.decode(reader.read(ids[start:end], end is None).encode()),
                end,
            )
            for part in piece.parts:
                if parts and parts[-1].kind == part.kind and part.name is None:
                    assert part.index == parts[-1].index
                    parts[-1].text += part.text
                else:
                    assert (part.kind == "call") == (part.name is not None)
                    parts.append(part)
        return replace(piece, parts=parts)


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
