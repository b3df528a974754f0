"""The decoupled model that runs the in-flight batching loop: token ids in, token ids out."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from headrace.engine.assembly import assemble
from headrace.engine.core import Engine, Latencies, Stats
from headrace.engine.intake import Intake
from headrace.engine.loop import EngineLoop
from headrace.engine.request import Event, Request
from headrace.errors import InvalidRequestError, first_line
from headrace.options import EngineOptions
from headrace.triton_models.call import Call
from headrace.triton_models.contract import (
    ACKNOWLEDGE,
    CANCEL_KEY,
    ENGINE_INPUTS,
    HEALTH_CHECK,
    RECEIPT,
)
from headrace.triton_models.metrics import Metrics
from headrace.triton_models.order import Order
from headrace.triton_models.outbox import Outbox
from headrace.triton_models.parameter_names import check_parameters
from headrace.triton_models.relay import Relay
from headrace.triton_models.request_fields import read_order
from headrace.triton_models.startup import loading
from headrace.triton_models.tensors import about_prompt, read_rows
from headrace.triton_models.vllm_fields import is_vllm, read_vllm_order

_log = logging.getLogger(__name__)


class EngineModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading(args) as parameters:
            self._options = EngineOptions.from_parameters(parameters)
            self._intake, engine = self.assemble(*_placed(self._options, args))
            self._intake.warm_up()
        self._metrics = Metrics({"model": args["model_name"], "version": args["model_version"]})
        self._outbox = Outbox(
            self._options.stream_delay_ms / 1000,
            cancel=self._cancel,
            # Whoever has seen a request end finds it in the metrics.
            before_last=self._metrics.publish,
        )
        self._loop = EngineLoop(engine, self._report)
        self._compilers = ThreadPoolExecutor(thread_name_prefix="headrace-grammar")

    def assemble(self, options: EngineOptions, gpu: int | None) -> tuple[Intake, Engine]:
        return assemble(options, gpu)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = Call(request, self._cancel)
            with _refusing(call):
                self._accept(request, call)

    def is_ready(self) -> bool:
        """Triton asks from release 26.03 on, from a thread of its own."""
        return self._loop.failure is None

    def finalize(self) -> None:
        self._compilers.shutdown()
        self._loop.close()
        self._outbox.close()
        self._metrics.close()

    def _accept(self, request: Any, call: Call) -> None:
        rows = read_rows(request, ENGINE_INPUTS)
        if CANCEL_KEY.name in rows[0]:
            self._outbox.cancel(rows[0][CANCEL_KEY.name])
            call.close()
            return
        if RECEIPT.name in rows[0]:
            self._outbox.confirm(rows[0][RECEIPT.name])
            call.close()
            return
        parameters = json.loads(request.parameters() or "{}")
        if (failure := self._loop.failure) or parameters.get(HEALTH_CHECK):
            call.close(("UNAVAILABLE", failure) if failure else None)
            return
        orders = self._orders(rows, parameters)
        acknowledges = rows[0].get(ACKNOWLEDGE.name, False)
        if any(order.params.structured_outputs for order in orders):
            # A grammar can take a second to compile, and all arrivals and cancels pass here.
            self._compilers.submit(self._start, call, orders, acknowledges)
        else:
            self._start(call, orders, acknowledges)

    def _orders(self, rows: list[dict[str, Any]], parameters: dict[str, Any]) -> list[Order]:
        if is_vllm(rows[0]):
            return [read_vllm_order(rows[0], parameters)]
        check_parameters(parameters)
        orders = []
        for index, row in enumerate(rows):
            with about_prompt(index, len(rows)):
                orders.append(read_order(row, self._intake, self._options.echo_prompt))
        return orders

    def _start(self, call: Call, orders: list[Order], acknowledges: bool) -> None:
        """Starts every prompt, or none."""
        with _refusing(call):
            requests = []
            for index, order in enumerate(orders):
                with about_prompt(index, len(orders)):
                    requests.append(self._intake.prepare(order.prompt, order.params))
                opening = order.opening(self._intake.tokenizer, index if len(orders) > 1 else None)
                call.add(requests[-1], opening, order.keeps_tokens)
            if acknowledges:
                call.send(Relay(requests[0].key))
            for request, order in zip(requests, orders, strict=True):
                self._outbox.open(request, call, order.stream)
                self._loop.submit(request)

    def _cancel(self, request: Request) -> None:
        self._loop.cancel(request)

    def _report(self, events: list[Event], stats: Stats, latencies: Latencies) -> None:
        self._metrics.record(stats, latencies)
        self._outbox.post(events)


def _placed(options: EngineOptions, args: dict[str, str]) -> tuple[EngineOptions, int | None]:
    """The device that `instance_group` gives. With KIND_MODEL, the engine places itself."""
    kind = args["model_instance_kind"]
    if kind == "CPU" and options.device == "auto":
        options = replace(options, device="cpu")
    return options, int(args["model_instance_device_id"]) if kind == "GPU" else None


@contextmanager
def _refusing(call: Call) -> Iterator[None]:
    """An error that got past here would leave the request open for ever."""
    try:
        yield
    except InvalidRequestError as error:
        call.close(("INVALID_ARG", str(error)))
    except Exception as error:
        _log.exception("a request could not be taken in")
        call.close(("INTERNAL", first_line(error)))
