"""Plays a model's part against the constraint and the parser of tool calls."""

import json
import random

import numpy as np

from headrace.text.calls.choice import ToolChoice
from headrace.text.calls.guides import CallGuides
from headrace.text.calls.learning import learn_spelling
from headrace.text.calls.parser import CallParser
from headrace.text.conversation.probes import TOOL, find_renderer
from headrace.text.grammars import Grammars
from headrace.text.stream import TextStream

END = 0


class Caller:
    def __init__(self, tokenizer):
        self.tokenizer, self.size = tokenizer, tokenizer.backend.get_vocab_size()
        self.renderer = find_renderer(tokenizer.pretrained, [TOOL])
        self.spelling = learn_spelling(self.renderer)
        self._guides = CallGuides(Grammars(tokenizer, self.size), self.spelling)
        texts = [tokenizer.piece(token) for token in range(self.size)]
        # Toward what closes a string or a call, so that a walk comes to an end.
        self._weights = np.array(
            [1 + 3000 * (len(t) < 3 and not t.isalnum()) for t in texts], float
        )
        self._weights[[t for t, text in tokenizer.added_tokens.items() if "end" not in text]] = 3e4

    def guide(self, functions, prompt="", **fields):
        choice, ids = ToolChoice(functions, **fields), self.tokenizer.encode(prompt)
        return self._guides.guide(choice, ids, frozenset({END}), 0)

    def allowed(self, constraint):
        mask = constraint.mask()
        if mask is None:
            return np.ones(self.size, bool)
        return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: self.size] > 0

    def follow(self, guide, text):
        """The constraint after that text, or None if it bans a part of it."""
        constraint = guide.start()
        for token in self.tokenizer.encode(text):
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
        """Content, calls and whether they are whole. That must not depend on how it is cut."""
        ids = self.tokenizer.encode(answer) if isinstance(answer, str) else answer
        some = sorted(random.Random(seed).choices(range(len(ids) + 1), k=3))
        whole, *others = (self._read(guide, ids, cuts) for cuts in ([], some, range(len(ids))))
        assert others == [whole] * 2
        return whole

    def _endings(self, guide):
        keyed = guide.calls.syntax.formats[0].keyed
        texts = [keyed.after_text.rstrip(), keyed.quote] if keyed else ['"']
        return [self.tokenizer.encode(text) for text in texts]

    def _read(self, guide, ids, cuts):
        syntax = guide.calls.syntax.decode(guide.calls.syntax.encoded)
        stream = TextStream(self.tokenizer, [], shown=list(syntax.marks))
        parser, content, calls, start = CallParser(syntax, guide.place), "", [], 0
        for end in (*cuts, None):
            text = stream.finish(ids[start:]) if end is None else stream.extend(ids[start:end])
            out, start = parser.push(text, end is None), end
            content += out.content
            for piece in out.calls:
                calls += [(piece.name, "")] if piece.name else []
                assert piece.index == len(calls) - 1
                calls[-1] = (calls[-1][0], calls[-1][1] + piece.arguments)
        return content, calls, out.are_calls_whole


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
