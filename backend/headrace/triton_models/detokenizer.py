"""The ensemble's last step: token ids to text. It also carries a client's cancel to the engine."""

import time
from collections import OrderedDict
from typing import Any

from headrace.text.answer import AnswerReader
from headrace.text.calls.parser import CallParser
from headrace.text.calls.syntax import Place, Syntax
from headrace.text.stream import TextStream
from headrace.text.tokenizer import Tokenizer
from headrace.triton_models.contracts import outputs
from headrace.triton_models.contracts.tensors import ENGINE_PARAMETER, Arrays
from headrace.triton_models.shared_tokenizer import load_tokenizer
from headrace.triton_models.startup import loading, other_model
from headrace.triton_models.transport.arrays import response, send
from headrace.triton_models.transport.errors import as_error
from headrace.triton_models.transport.lifeline import answer_launcher
from headrace.triton_models.transport.relay import Delta, Opening, Relay
from headrace.triton_models.transport.signals import EngineSignals

# A live request sends heartbeats, so one this silent has ended without our hearing of it.
_FORGET_SECONDS = 3600


class _Decoding:
    """The sequences of one prompt."""

    def __init__(self, opening: Opening, tokenizer: Tokenizer) -> None:
        self.heard_at = 0.0
        self._opening = opening
        self._tokenizer = tokenizer
        self._readers: dict[int, AnswerReader] = {}
        # For the vLLM contract: how each sequence stands when it has no new token.
        is_vllm = opening.contract == "vllm"
        self._standing = [Delta(index) for index in range(opening.sequences * is_vllm)]
        # For the LLM API's, which repeats it in every response.
        self._text_so_far = ""

    def arrays(self, parts: list[Delta]) -> list[Arrays]:
        """One entry for each response."""
        opening, tokenizer = self._opening, self._tokenizer
        texts, thoughts = {}, {}
        for part in parts:
            texts[part.index], thoughts[part.index] = self._text_and_thought(part)
        if opening.contract == "llmapi" and parts:
            self._text_so_far += texts[0]
            return [outputs.llmapi_arrays(opening, parts[0], self._text_so_far)]
        if opening.contract == "vllm" and parts:
            return [outputs.vllm_arrays(opening, self._with_all_others(parts), texts, tokenizer)]
        return [
            outputs.text_arrays(opening, group, texts, thoughts, tokenizer)
            | outputs.token_arrays(opening, group)
            for group in outputs.grouped(opening, parts)
        ]

    def _text_and_thought(self, part: Delta) -> tuple[str, str]:
        opening = self._opening
        echo = "" if part.index in self._readers else self._begin(part.index)
        reader = self._readers[part.index]
        piece = reader.read(part.token_ids, bool(part.finish_reason), part.stopped_by)
        if not opening.wants_parts:
            return echo + piece.content, piece.reasoning
        piece.cached_tokens = opening.cached_tokens
        return piece.encode(), ""

    def _begin(self, index: int) -> str:
        opening, parser, marks = self._opening, None, []
        skips = opening.skip_special_tokens
        if opening.syntax:
            syntax, place = Syntax.decode(opening.syntax[0]), Place(*opening.syntax[1])
            parser, marks = CallParser(syntax, place, not skips), [*syntax.marks]
        stream = TextStream(
            self._tokenizer, opening.prompt_end, opening.stop, opening.min_tokens, marks, skips
        )
        self._readers[index] = AnswerReader(stream, parser)
        return opening.echo

    def _with_all_others(self, parts: list[Delta]) -> list[Delta]:
        every = self._standing[:]
        for part in parts:
            every[part.index] = part
            self._standing[part.index] = Delta(
                part.index,
                cumulative_logprob=part.cumulative_logprob,
                finish_reason=part.finish_reason,
            )
        return every


class DetokenizerModel:
    def initialize(self, args: dict[str, str]) -> None:
        answer_launcher(args["model_name"])
        with loading(args) as parameters:
            self._signals = EngineSignals(other_model(args, parameters, ENGINE_PARAMETER))
            self._tokenizer = load_tokenizer(args, parameters)
        # By the engine's key, longest silent first.
        self._decodings: OrderedDict[str, _Decoding] = OrderedDict()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            arrays = []
            try:
                relay = Relay.decode(request.inputs()[0].as_numpy().item())
            except (ValueError, TypeError, RecursionError):
                message = "relay must come from the engine; send requests to the ensemble"
                relay = Relay("", error=("INVALID_ARGUMENT", message), last=True)
            if relay.receipt:
                self._signals.confirm(relay.receipt)
            if request.is_cancelled():
                relay = self._abandon(relay, Relay(relay.key, last=True))
            try:
                arrays = self._decode(relay)
            except Exception as error:
                relay = self._abandon(relay, Relay(relay.key, error=as_error(error), last=True))
            if relay.last:
                self._decodings.pop(relay.key, None)
            wanted = request.requested_output_names()
            responses = [response(each, wanted) for each in arrays]
            send(request.get_response_sender(), responses, relay.error, closes=True)

    def finalize(self) -> None:
        self._signals.close()

    def _abandon(self, relay: Relay, instead: Relay) -> Relay:
        """Stops the engine's work on every prompt of a request, unless that is over."""
        if relay.call:
            self._signals.cancel(relay.call)
        return instead

    def _decode(self, relay: Relay) -> list[Arrays]:
        now = time.monotonic()
        if relay.opening is not None:
            self._forget_silent(now)
            self._decodings[relay.key] = _Decoding(relay.opening, self._tokenizer)
        decoding = self._decodings.get(relay.key)
        if decoding is None:  # no tokens yet, or abandoned
            return []
        decoding.heard_at = now
        self._decodings.move_to_end(relay.key)
        return decoding.arrays(relay.parts)

    def _forget_silent(self, now: float) -> None:
        while self._decodings:
            if now - next(iter(self._decodings.values())).heard_at < _FORGET_SECONDS:
                break
            self._decodings.popitem(last=False)
