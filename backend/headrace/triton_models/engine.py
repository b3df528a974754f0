"""The decoupled model that runs the in-flight batching loop: token ids in, token ids out."""

import json
import logging
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.engine.assembly import assemble
from headrace.engine.core import Latencies, Stats
from headrace.engine.loop import EngineLoop
from headrace.engine.request import Event, Request
from headrace.errors import InvalidRequestError, first_line
from headrace.options import EngineOptions
from headrace.text.incremental import CONTEXT_TOKENS
from headrace.triton_models.contract import CANCEL_KEY, GENERATION_INPUTS, INPUT_IDS, RELAY
from headrace.triton_models.metrics import Metrics
from headrace.triton_models.outbox import Outbox
from headrace.triton_models.relay import Opening, Relay
from headrace.triton_models.request_fields import check_parameters, sampling_params
from headrace.triton_models.startup import loading
from headrace.triton_models.tensors import FINAL, read_inputs, send_parts, string_tensor

_log = logging.getLogger(__name__)


class _Channel:
    """Answers in relays if those are all that was asked for, as in the ensemble; else in ids."""

    def __init__(self, request: Any) -> None:
        self._sender = request.get_response_sender()
        self._wanted = set(request.requested_output_names())
        self._relayed = self._wanted == {RELAY.name}
        self.opening: Opening | None = None

    @property
    def needs_heartbeats(self) -> bool:
        return self._relayed

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, relay: Relay) -> None:
        if self._relayed:
            if relay.parts:
                relay.opening, self.opening = self.opening, None
            response = pb_utils.InferenceResponse([string_tensor(RELAY.name, relay.encode())])
            self._sender.send(response, flags=FINAL if relay.last else 0)
        else:
            send_parts(self._sender, relay, self._wanted, self.opening, closes=relay.last)


class EngineModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as parameters:
            options = EngineOptions.from_parameters(parameters)
            self._intake, engine = assemble(options)
        self._metrics = Metrics({"model": args["model_name"], "version": args["model_version"]})
        self._outbox = Outbox(
            options.stream_delay_ms / 1000,
            cancel=lambda request: self._loop.cancel(request),
            # Whoever has seen a request end finds it in the metrics.
            before_last=self._metrics.publish,
        )
        self._loop: EngineLoop = EngineLoop(engine, self._report)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            channel = _Channel(request)
            try:
                self._accept(request, channel)
            except InvalidRequestError as error:
                channel.send(Relay("", error=("INVALID_ARG", str(error)), last=True))
            except Exception as error:
                # Raised from here, it would leave the request open for ever.
                _log.exception("a request could not be taken in")
                channel.send(Relay("", error=("INTERNAL", first_line(error)), last=True))

    def finalize(self) -> None:
        self._loop.close()
        self._outbox.close()
        self._metrics.close()

    def _accept(self, triton_request: Any, channel: _Channel) -> None:
        inputs = read_inputs(triton_request, (INPUT_IDS, *GENERATION_INPUTS))
        if CANCEL_KEY.name in inputs:
            self._outbox.cancel(inputs[CANCEL_KEY.name])
            channel.send(Relay("", last=True))
            return
        check_parameters(json.loads(triton_request.parameters() or "{}"))
        if INPUT_IDS.name not in inputs:
            raise InvalidRequestError("the request has no prompt; send input_ids")
        params = sampling_params(inputs, self._intake)
        request = self._intake.prepare(inputs[INPUT_IDS.name], params)
        channel.opening = _opening(request, inputs)
        self._outbox.open(request, channel, channel.opening.stream)
        self._loop.submit(request)

    def _report(self, events: list[Event], stats: Stats, latencies: Latencies) -> None:
        self._metrics.record(stats, latencies)
        self._outbox.post(events)


def _opening(request: Request, inputs: dict[str, Any]) -> Opening:
    echo = not inputs.get("exclude_input_in_output", True)
    return Opening(
        prompt_tokens=len(request.prompt),
        prompt=list(request.prompt if echo else request.prompt[-CONTEXT_TOKENS:]),
        echo=echo,
        stream=inputs.get("stream", False),
        stop=list(request.params.stop),
        min_tokens=request.params.min_tokens,
    )
