"""The ensemble's last step: token ids to text. It also carries a client's cancel to the engine."""

import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.errors import InvalidOptionError, first_line
from headrace.text.stream import TextStream
from headrace.triton_models.contract import CANCEL_KEY, ENGINE_PARAMETER, RELAY
from headrace.triton_models.relay import Opening, Part, Relay
from headrace.triton_models.startup import load_tokenizer, loading
from headrace.triton_models.tensors import read_inputs, send_parts, string_tensor

_log = logging.getLogger(__name__)
# A live request sends heartbeats, so one this silent has ended without our hearing of it.
_FORGET_SECONDS = 3600


@dataclass
class _Decoding:
    opening: Opening
    heard_at: float = 0.0
    streams: dict[int, TextStream] = field(default_factory=dict)


class DetokenizerModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as parameters:
            self._engine = parameters.get(ENGINE_PARAMETER)
            if not self._engine:
                raise InvalidOptionError(
                    f"{args['model_name']} has no parameter {ENGINE_PARAMETER};"
                    " set it to the name of the engine's Triton model"
                )
            self._tokenizer = load_tokenizer(args, parameters)
        # By the engine's key, longest silent first.
        self._decodings: OrderedDict[str, _Decoding] = OrderedDict()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            opening, texts = None, list[str]()
            try:
                relay = Relay.decode(read_inputs(request, [RELAY])[RELAY.name])
            except (ValueError, TypeError, KeyError):
                message = "relay must come from the engine; send requests to the ensemble"
                relay = Relay("", error=("INVALID_ARG", message), last=True)
            if request.is_cancelled():
                relay = self._abandon(relay, Relay(relay.key, last=True))
            try:
                opening, texts = self._decode(relay)
            except Exception as error:
                _log.exception("tokens could not be decoded")
                failure = Relay(relay.key, error=("INTERNAL", first_line(error)), last=True)
                relay = self._abandon(relay, failure)
            if relay.last:
                self._decodings.pop(relay.key, None)
            sender, wanted = request.get_response_sender(), request.requested_output_names()
            send_parts(sender, relay, wanted, opening, texts, closes=True)

    def _abandon(self, relay: Relay, instead: Relay) -> Relay:
        """Stops the engine's work on a request, unless that is over."""
        if not relay.last:
            cancel = pb_utils.InferenceRequest(
                model_name=self._engine,
                inputs=[string_tensor(CANCEL_KEY.name, relay.key.encode())],
                requested_output_names=[RELAY.name],
            )
            for response in cancel.exec(decoupled=True):
                if response.has_error():
                    _log.error("a cancel did not reach the engine: %s", response.error().message())
        return instead

    def _decode(self, relay: Relay) -> tuple[Opening | None, list[str]]:
        now = time.monotonic()
        if relay.opening is not None:
            self._forget_silent(now)
            self._decodings[relay.key] = _Decoding(relay.opening)
        decoding = self._decodings.get(relay.key)
        if decoding is None:  # no tokens yet, or abandoned
            return None, []
        decoding.heard_at = now
        self._decodings.move_to_end(relay.key)
        return decoding.opening, [self._text(decoding, part) for part in relay.parts]

    def _text(self, decoding: _Decoding, part: Part) -> str:
        opening, echo = decoding.opening, ""
        if part.index not in decoding.streams:
            decoding.streams[part.index] = TextStream(
                self._tokenizer, opening.prompt, opening.stop, opening.min_tokens
            )
            echo = self._tokenizer.decode(opening.prompt) if opening.echo else ""
        stream = decoding.streams[part.index]
        if part.finish_reason:
            return echo + stream.finish(part.token_ids, part.stopped_by)
        return echo + stream.extend(part.token_ids)

    def _forget_silent(self, now: float) -> None:
        while self._decodings:
            if now - next(iter(self._decodings.values())).heard_at < _FORGET_SECONDS:
                break
            self._decodings.popitem(last=False)
