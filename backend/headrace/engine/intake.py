"""Checks a request against the model and turns it into sequences, before the loop sees it."""

import dataclasses
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from headrace.engine.defaults import GenerationDefaults
from headrace.engine.limits import Limits
from headrace.engine.request import Choice, Request
from headrace.errors import InvalidRequestError, bad_field
from headrace.sampling_params import SamplingParams, whole_number
from headrace.scheduling import sequence
from headrace.step import SamplingSpec
from headrace.text.stream import TextStream
from headrace.text.tokenizer import Tokenizer

# Below this, dividing by the temperature is greedy decoding with a risk of overflow.
_GREEDY_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class Intake:
    """Holds no state that changes, so any thread may use it."""

    vocab_size: int
    limits: Limits
    defaults: GenerationDefaults
    tokenizer: Tokenizer | None
    prefix_caching: bool = True

    def prepare(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        if len(prompt) == 0:
            raise InvalidRequestError("the prompt is empty; send at least one token")
        self.limits.check_prompt(len(prompt))
        prompt = self._token_ids("the prompt", prompt)
        spec = self._sampling_spec(params)
        max_tokens = self.defaults.pick(params, "max_tokens", None)
        if max_tokens is not None:
            max_tokens = max(max_tokens, params.min_tokens)
        # With the prefix cache off, a request's own sequences still share their prompt.
        private_salt = secrets.token_bytes(16) if params.n > 1 else None
        salt = b"" if self.prefix_caching else private_salt

        request = Request(prompt, params)
        for index in range(params.n):
            text = None
            if params.stop:
                text = TextStream(self.text_for("stop"), prompt, params.stop, params.min_tokens)
            tokens = sequence.Sequence(prompt[:], dataclasses.replace(spec, index=index), salt)
            choice = Choice(request, index, tokens, max_tokens, self.limits.sequence_tokens, text)
            request.unfinished.append(choice)
        return request

    def text_for(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(
                f"{purpose} needs a tokenizer, and this model has none; use token ids"
            )
        return self.tokenizer

    def _token_ids(self, where: str, token_ids: Iterable[int]) -> list[int]:
        name, size = f"a token id in {where}", self.vocab_size
        return [
            token
            if type(token) is int and 0 <= token < size
            else whole_number(name, token, 0, size - 1)
            for token in token_ids
        ]

    def _sampling_spec(self, params: SamplingParams) -> SamplingSpec:
        pick = self.defaults.pick
        temperature, top_k = pick(params, "temperature", 0.0), pick(params, "top_k", 0)
        greedy = temperature < _GREEDY_TEMPERATURE or top_k == 1
        stop_ids = set(self._token_ids("stop_token_ids (end_id)", params.stop_token_ids))
        if not params.ignore_eos:
            # A configuration may name an end token that the vocabulary lacks.
            stop_ids |= {token for token in self.defaults.eos_token_ids if token < self.vocab_size}
        self._token_ids("logit_bias", params.logit_bias)
        return SamplingSpec(
            temperature=0.0 if greedy else temperature,
            top_k=max(top_k, 0),
            top_p=pick(params, "top_p", 1.0),
            min_p=pick(params, "min_p", 0.0),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            repetition_penalty=pick(params, "repetition_penalty", 1.0),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias,
            bad_phrases=self._bad_phrases(params.bad_words),
            min_tokens=params.min_tokens,
            stop_token_ids=frozenset(stop_ids),
            logprobs=params.logprobs,
        )

    def _bad_phrases(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        phrases: set[tuple[int, ...]] = set()
        for word in words:
            spellings = self.text_for("bad_words").spellings(word)
            if any(max(spelling) >= self.vocab_size for spelling in spellings):
                raise bad_field("a word in bad_words", word, "within the model's vocabulary")
            phrases |= spellings
        return tuple(phrases)
