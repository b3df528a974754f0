"""Takes a Triton request into the engine, or refuses it. Cheap checks come first."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from headrace import request_limits
from headrace.engine.intake import Intake
from headrace.engine.loop import EngineLoop
from headrace.engine.request import Abort, Request
from headrace.errors import InvalidRequestError, bad_field
from headrace.options import EngineOptions
from headrace.triton_models.call import Call
from headrace.triton_models.contract import ACKNOWLEDGE, INPUT_IDS, PROMPT_NAMES
from headrace.triton_models.errors import as_error
from headrace.triton_models.lanes import Lanes
from headrace.triton_models.llmapi_fields import is_llmapi, read_llmapi_order, split_parameters
from headrace.triton_models.order import Order
from headrace.triton_models.outbox import Outbox
from headrace.triton_models.parameter_names import check_parameters
from headrace.triton_models.parameters import Parameters
from headrace.triton_models.relay import Opening, Relay
from headrace.triton_models.request_fields import read_order
from headrace.triton_models.tensors import Row, about_prompt, text_size
from headrace.triton_models.vllm_fields import is_vllm, read_vllm_order

_log = logging.getLogger(__name__)
# All arrivals and cancels pass through Triton's one thread. More than this is read on another.
_QUICK_BYTES, _QUICK_SEQUENCES = 4096, 256
_LARGE_BYTES = 2**16
_LOGGED_TOKENS = 1000


@dataclass
class Arrival:
    call: Call
    rows: list[Row]
    parameters: Parameters
    at: float
    # Bytes of text, the prompts aside.
    size: int
    # Its places in the engine's queue.
    places: int


class Reception:
    def __init__(
        self, options: EngineOptions, intake: Intake, loop: EngineLoop, outbox: Outbox
    ) -> None:
        self._options, self._intake, self._loop, self._outbox = options, intake, loop, outbox
        self._readers = Lanes([_LARGE_BYTES], 1, "large requests wait to be read")
        # A grammar can take seconds to compile, so nothing else waits for these threads.
        self._compilers = Lanes([_QUICK_BYTES, _LARGE_BYTES], 2, "grammars wait to be compiled")

    def receive(self, call: Call, rows: list[Row], parameters: Parameters) -> None:
        size = sum(text_size(row, row.keys() - PROMPT_NAMES) for row in rows)
        self._loop.admission.enter(len(rows), len(rows))
        arrival = Arrival(call, rows, parameters, time.monotonic(), size, len(rows))
        with self._refusing(arrival):
            self._run(size > _QUICK_BYTES, arrival, self._read)

    def close(self) -> None:
        self._readers.close()
        self._compilers.close()

    def _run(self, is_slow: bool, arrival: Arrival, work: Callable[[Arrival], None]) -> None:
        def guarded() -> None:
            if arrival.call.is_abandoned:
                self._loop.admission.leave(arrival.places)
                arrival.call.close(("CANCELLED", "the request was cancelled"))
                return
            with self._refusing(arrival):
                work(arrival)

        if is_slow:
            self._readers.submit(arrival.size + 1, guarded)
        else:
            guarded()

    def _read(self, arrival: Arrival) -> None:
        orders = self._orders(arrival.rows, arrival.parameters.given)
        sequences = sum(order.params.n for order in orders)
        request_limits.BATCH_SEQUENCES.check("the batch", sequences)
        if sequences > arrival.places:
            self._loop.admission.enter(sequences, len(orders), held=arrival.places)
            arrival.places = sequences
        self._run(sequences > _QUICK_SEQUENCES, arrival, partial(self._start, orders))

    def _orders(self, rows: list[Row], parameters: dict[str, Any]) -> list[Order]:
        if INPUT_IDS.name not in rows[0]:
            raise InvalidRequestError("the request has no prompt; send input_ids")
        if is_vllm(rows[0]) or is_llmapi(rows[0]):
            if len(rows) > 1:
                raise bad_field("the batch's size", len(rows), "1 in this contract")
            read = read_vllm_order if is_vllm(rows[0]) else read_llmapi_order
            return [read(rows[0], parameters)]
        inputs, others = split_parameters(parameters)
        check_parameters(others)
        orders = []
        for index, row in enumerate(rows):
            with about_prompt(index, len(rows)):
                orders.append(read_order(inputs | row, self._intake, self._options.echo_prompt))
        return orders

    def _start(self, orders: list[Order], arrival: Arrival) -> None:
        """Starts every prompt, or none."""
        call, started = arrival.call, []
        for index, order in enumerate(orders):
            with about_prompt(index, len(orders)):
                request = self._prepare(order, arrival)
            opening = order.opening(self._intake.tokenizer, index if len(orders) > 1 else None)
            started.append((request, order, opening))
        for request, order, opening in started:
            call.add(request, opening, order.keeps_tokens)
        if arrival.rows[0].get(ACKNOWLEDGE.name):
            call.is_queued = False
            call.send(Relay(started[0][0].key))
        # From here it has heartbeats, and so learns of a cancel while its grammar waits.
        for request, order, _ in started:
            self._outbox.open(request, call, order.stream)
            self._loop.hold(request)
        if call.is_abandoned:
            call.cancel()
        if not any(order.has_grammar for order in orders):
            self._submit(started)
            return
        size = arrival.size + len(str(arrival.parameters.given))
        try:
            self._compilers.submit(size, partial(self._submit, started))
        except Exception as error:
            self._refuse_held(started, error)

    def _submit(self, started: list[tuple[Request, Order, Opening]]) -> None:
        try:
            for index, (request, order, opening) in enumerate(started):
                # The loop ends one that is too late before any step.
                is_wanted = self._loop.is_held(request) and time.monotonic() < request.deadline
                if order.has_grammar and is_wanted:
                    with about_prompt(index, len(started)):
                        order.constrain(self._intake, request, opening)
        except Exception as error:
            self._refuse_held(started, error)
        for request, _, _ in started:
            self._loop.submit(request)

    def _refuse_held(self, started: list[tuple[Request, Order, Opening]], error: Exception) -> None:
        status, message = as_error(error)
        reasons: dict[str, Any] = {"INVALID_ARGUMENT": "refused", "UNAVAILABLE": "overloaded"}
        for request, _, _ in started:
            self._loop.end(Abort(request, reasons.get(status, "error"), message))

    def _prepare(self, order: Order, arrival: Arrival) -> Request:
        timeouts = filter(None, (arrival.parameters.timeout, self._options.request_timeout))
        request = self._intake.unconstrained(order.prompt, order.params)
        request.arrived_at, request.timeout = arrival.at, min(timeouts, default=math.inf)
        if self._options.enable_log_requests:
            start, tokenizer = request.prompt[:_LOGGED_TOKENS].tolist(), self._intake.tokenizer
            shown = tokenizer.decode(start) if tokenizer else start
            _log.info("A prompt of %d tokens: %s", len(request.prompt), json.dumps(shown))
        return request

    @contextmanager
    def _refusing(self, arrival: Arrival) -> Iterator[None]:
        """An error that got past here would leave the request open for ever."""
        try:
            yield
        except Exception as error:
            self._loop.admission.leave(arrival.places)
            arrival.call.close(as_error(error))
