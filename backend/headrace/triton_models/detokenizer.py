"""The ensemble's last step: token ids to text. It also carries a client's cancel to the engine."""

import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headrace.text.stream import TextStream
from headrace.text.tokenizer import Tokenizer
from headrace.triton_models import outputs
from headrace.triton_models.asking import ask_to_cancel, send_receipt
from headrace.triton_models.contract import ENGINE_PARAMETER, Arrays
from headrace.triton_models.errors import as_error
from headrace.triton_models.pulse import answer_launcher
from headrace.triton_models.relay import Opening, Part, Relay
from headrace.triton_models.shared_tokenizer import load_tokenizer
from headrace.triton_models.startup import loading, other_model
from headrace.triton_models.tensors import response, send

# A live request sends heartbeats, so one this silent has ended without our hearing of it.
_FORGET_SECONDS = 3600


class _Decoding:
    """The sequences of one prompt."""

    def __init__(self, opening: Opening, tokenizer: Tokenizer) -> None:
        self.heard_at = 0.0
        self._opening = opening
        self._tokenizer = tokenizer
        self._streams: dict[int, TextStream] = {}
        # For the vLLM contract: how each sequence stands when it has no new token.
        self._standing = [Part(index) for index in range(opening.sequences * opening.speaks_vllm)]

    def arrays(self, parts: list[Part]) -> list[Arrays]:
        """One entry for each response."""
        opening, tokenizer = self._opening, self._tokenizer
        texts = {part.index: self._text(part) for part in parts}
        if opening.speaks_vllm and parts:
            return [outputs.vllm_arrays(opening, self._with_all_others(parts), texts, tokenizer)]
        return [
            outputs.text_arrays(opening, group, texts, tokenizer)
            | outputs.token_arrays(opening, group)
            for group in outputs.grouped(opening, parts)
        ]

    def _text(self, part: Part) -> str:
        opening, echo = self._opening, ""
        if part.index not in self._streams:
            self._streams[part.index] = TextStream(
                self._tokenizer, opening.prompt_end, opening.stop, opening.min_tokens
            )
            echo = opening.echo
        stream = self._streams[part.index]
        if part.finish_reason:
            return echo + stream.finish(part.token_ids, part.stopped_by)
        return echo + stream.extend(part.token_ids)

    def _with_all_others(self, parts: list[Part]) -> list[Part]:
        every = self._standing[:]
        for part in parts:
            every[part.index] = part
            self._standing[part.index] = Part(
                part.index,
                cumulative_logprob=part.cumulative_logprob,
                finish_reason=part.finish_reason,
            )
        return every


class DetokenizerModel:
    def initialize(self, args: dict[str, str]) -> None:
        answer_launcher(args["model_name"])
        with loading(args) as parameters:
            self._engine = other_model(args, parameters, ENGINE_PARAMETER)
            self._tokenizer = load_tokenizer(args, parameters)
        # By the engine's key, longest silent first.
        self._decodings: OrderedDict[str, _Decoding] = OrderedDict()
        # On a thread, since the engine may be busy taking in a long prompt.
        self._receipts = ThreadPoolExecutor(1, "headrace-receipts")

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            arrays = []
            try:
                relay = Relay.decode(request.inputs()[0].as_numpy().item())
            except (ValueError, TypeError, RecursionError):
                message = "relay must come from the engine; send requests to the ensemble"
                relay = Relay("", error=("INVALID_ARGUMENT", message), last=True)
            if relay.receipt:
                self._receipts.submit(send_receipt, self._engine, relay.receipt)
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
        self._receipts.shutdown(cancel_futures=True)

    def _abandon(self, relay: Relay, instead: Relay) -> Relay:
        """Stops the engine's work on a request, unless that is over."""
        if not relay.last:
            ask_to_cancel(self._engine, relay.key)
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
