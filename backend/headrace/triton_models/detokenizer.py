"""The ensemble's last step: token ids to text. It also carries a client's cancel to the engine."""

from contextlib import suppress
from functools import partial
from typing import Any

from headrace.text.tokenizer import Tokenizer
from headrace.triton_models.decoding import Decoding
from headrace.triton_models.shared_tokenizer import load_tokenizer
from headrace.triton_models.startup import loading
from headrace.triton_models.transport.arrays import response, send
from headrace.triton_models.transport.errors import as_error
from headrace.triton_models.transport.lifeline import ModelStatus, answer_launcher
from headrace.triton_models.transport.line_end import LineEnd
from headrace.triton_models.transport.relay import Error, Heard, Relay

_FOREIGN: Error = (
    "INVALID_ARGUMENT",
    "relay must come from the engine; send requests to the ensemble",
)


class _Answer:
    """All responses to one call."""

    def __init__(self, request: Any, tokenizer: Tokenizer) -> None:
        self._sender, self._tokenizer = request.get_response_sender(), tokenizer
        self._wanted = set(request.requested_output_names())
        # By the engine's key for each prompt.
        self._decodings: dict[str, Decoding] = {}
        self._error: Error | None = None

    def take(self, relay: Relay) -> bool:
        """An error goes last, so it waits for the engine to end the call."""
        closes = not relay.call
        try:
            responses = [] if self._error else self._responses(relay)
            send(self._sender, responses, (self._error or relay.error) if closes else None, closes)
        except Exception as error:  # it must not end the other calls on its line
            self._error = as_error(error)
            with suppress(Exception):
                send(self._sender, [], self._error if closes else None, closes)
        return closes or not self._error

    def _responses(self, relay: Relay) -> list[Any]:
        if relay.opening is not None:
            self._decodings[relay.key] = Decoding(relay.opening, self._tokenizer, self._wanted)
        arrays = self._decodings[relay.key].arrays(relay.parts) if relay.parts else []
        return [response(each, self._wanted) for each in arrays]


class DetokenizerModel:
    def initialize(self, args: dict[str, str]) -> None:
        # By name. An engine that is reloaded has a new one.
        self._lines: dict[str, LineEnd] = {}
        answer_launcher(
            args["model_name"],
            lambda _: ModelStatus(any(e.is_busy for e in [*self._lines.values()])),
        )
        with loading(args) as parameters:
            self._tokenizer = load_tokenizer(args, parameters)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            answer = _Answer(request, self._tokenizer)
            try:
                relay = Relay.decode(request.inputs()[0].as_numpy().item())
                if relay.line:
                    self._hear(request, relay, answer)
                    continue
            except (ValueError, TypeError, RecursionError, OSError):
                relay = Relay("", error=_FOREIGN)
            relay.call = ""  # one that has no line is a whole answer
            answer.take(relay)

    def _hear(self, request: Any, heartbeat: Relay, answer: _Answer) -> None:
        name, heard = (
            heartbeat.line,
            Heard(heartbeat.call, heartbeat.is_first, request.is_cancelled()),
        )
        line = self._lines.get(name)
        if line is None:
            line = self._lines[name] = LineEnd(name, partial(self._lines.pop, name, None))
        if heard.is_first:
            line.keep(heard.call, answer)
        else:
            answer.take(Relay(""))
        line.reply(heard)
