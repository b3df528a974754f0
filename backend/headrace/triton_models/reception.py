"""Takes a Triton request into the engine, or refuses it. Cheap checks come first."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from headrace import request_limits
from headrace.engine.intake import Intake
from headrace.engine.loop import EngineLoop
from headrace.engine.request import Request
from headrace.errors import InvalidRequestError, bad_field
from headrace.options import EngineOptions
from headrace.triton_models.call import Call
from headrace.triton_models.contract import ACKNOWLEDGE, INPUT_IDS, PROMPT_NAMES
from headrace.triton_models.errors import as_error
from headrace.triton_models.order import Order
from headrace.triton_models.outbox import Outbox
from headrace.triton_models.parameter_names import check_parameters
from headrace.triton_models.relay import Relay
from headrace.triton_models.request_fields import read_order
from headrace.triton_models.tensors import Row, about_prompt, text_size
from headrace.triton_models.vllm_fields import is_vllm, read_vllm_order

_log = logging.getLogger(__name__)
# All arrivals and cancels pass through Triton's one thread. More than this is read on another.
_QUICK_BYTES, _QUICK_SEQUENCES = 4096, 256
_LOGGED_TOKENS = 1000


@dataclass
class Arrival:
    call: Call
    rows: list[Row]
    parameters: dict[str, Any]
    # Seconds, or None for the server's.
    timeout: float | None
    at: float


class Reception:
    def __init__(
        self, options: EngineOptions, intake: Intake, loop: EngineLoop, outbox: Outbox
    ) -> None:
        self._options, self._intake, self._loop, self._outbox = options, intake, loop, outbox
        self._aside = ThreadPoolExecutor(thread_name_prefix="headrace-reception")

    def receive(
        self, call: Call, rows: list[Row], parameters: dict[str, Any], timeout: float | None
    ) -> None:
        arrival = Arrival(call, rows, parameters, timeout, time.monotonic())
        self._loop.admission.enter(len(rows))
        settings = sum(text_size(row, row.keys() - PROMPT_NAMES) for row in rows)
        self._run(settings > _QUICK_BYTES, self._read, arrival)

    def close(self) -> None:
        self._aside.shutdown()

    def _run(self, is_slow: bool, work: Callable[..., None], *arguments: Any) -> None:
        if is_slow:
            self._aside.submit(work, *arguments)
        else:
            work(*arguments)

    def _read(self, arrival: Arrival) -> None:
        with self._refusing(arrival):
            orders = self._orders(arrival.rows, arrival.parameters)
            sequences = sum(order.params.n for order in orders)
            request_limits.BATCH_SEQUENCES.check("the batch", sequences)
            # A grammar can take a second to compile.
            has_grammar = any(order.params.structured_outputs for order in orders)
            self._run(has_grammar or sequences > _QUICK_SEQUENCES, self._start, arrival, orders)

    def _orders(self, rows: list[Row], parameters: dict[str, Any]) -> list[Order]:
        if INPUT_IDS.name not in rows[0]:
            raise InvalidRequestError("the request has no prompt; send input_ids")
        if is_vllm(rows[0]):
            if len(rows) > 1:
                raise bad_field("the batch's size", len(rows), "1 in the vLLM contract")
            return [read_vllm_order(rows[0], parameters)]
        check_parameters(parameters)
        orders = []
        for index, row in enumerate(rows):
            with about_prompt(index, len(rows)):
                orders.append(read_order(row, self._intake, self._options.echo_prompt))
        return orders

    def _start(self, arrival: Arrival, orders: list[Order]) -> None:
        """Starts every prompt, or none."""
        call, started = arrival.call, []
        with self._refusing(arrival):
            requests = []
            for index, order in enumerate(orders):
                with about_prompt(index, len(orders)):
                    requests.append(self._prepare(order, arrival))
                opening = order.opening(self._intake.tokenizer, index if len(orders) > 1 else None)
                call.add(requests[-1], opening, order.keeps_tokens)
            if arrival.rows[0].get(ACKNOWLEDGE.name):
                call.send(Relay(requests[0].key))
            started = list(zip(requests, orders, strict=True))
        for request, order in started:
            self._outbox.open(request, call, order.stream)
            self._loop.submit(request)

    def _prepare(self, order: Order, arrival: Arrival) -> Request:
        timeouts = filter(None, (arrival.timeout, self._options.request_timeout))
        params, timeout = order.params, min(timeouts, default=math.inf)
        if params.structured_outputs and time.monotonic() > arrival.at + timeout:
            # Not worth compiling, since the loop will end it before any step.
            params = replace(params, structured_outputs=None)
        request = self._intake.prepare(order.prompt, params)
        request.arrived_at, request.timeout = arrival.at, timeout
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
            self._loop.admission.leave(len(arrival.rows))
            arrival.call.close(as_error(error))
