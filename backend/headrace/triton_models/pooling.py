"""The one Triton model of an embedder or a reranker: texts in, vectors or scores out.

It is not decoupled. It answers after `execute` has returned, so all calls share the engine's steps.
"""

import time
from functools import partial
from typing import Any

import numpy as np

from headrace import request_limits
from headrace.engine.pooling import Pooler
from headrace.engine.startup.engine import build_engine
from headrace.options import EngineOptions
from headrace.system import allocator
from headrace.system.request_log import Origin
from headrace.triton_models.contracts.parameters import RequestParameters, origin_of
from headrace.triton_models.contracts.pooling import check_parameters, read_job
from headrace.triton_models.contracts.tensors import POOLING_INPUTS
from headrace.triton_models.service import Service
from headrace.triton_models.startup import loading, placed
from headrace.triton_models.transport.arrays import Row, read_rows, response, send, text_size
from headrace.triton_models.transport.errors import Failure, as_error
from headrace.triton_models.transport.lanes import Lanes
from headrace.triton_models.transport.lifeline import answer_launcher
from headrace.triton_models.transport.pooling_calls import PoolingCall, PoolingCalls

# A tokenizer reads this in a few milliseconds, which is not worth a thread.
_SHORT_BYTES, _SHORT_ROWS, _HUGE_BYTES = 2**13, 32, 2**20
# So many inputs take one place in the queue. An input is over in a step, unlike a generation.
_INPUTS_A_PLACE = 16


class PoolingModel:
    def initialize(self, args: dict[str, str]) -> None:
        answer_launcher(args["model_name"], lambda phase: self._service.status(phase))
        allocator.stop_being_thrifty()
        with loading(args) as parameters:
            self._options, gpu = placed(EngineOptions.from_parameters(parameters), args)
            processor, engine = build_engine(self._options, gpu)
            self._pooler = Pooler(processor)
            self._service: Service = (service := Service(args, self._options))
            self._calls = PoolingCalls(self._pooler, service.cancel, service.metrics.publish)
            service.start(engine, self._calls)
        self._loop = service.loop
        self._lanes = Lanes([_HUGE_BYTES], 1, "texts wait for its tokenizer")

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._accept(request, sender)
            except Exception as error:  # raised from here, it would leave the request open
                self._refuse(sender, origin_of(request), error)

    def is_ready(self) -> bool:
        return self._service.failure() is None

    def finalize(self) -> None:
        self._service.close(self._lanes.close)

    def _accept(self, request: Any, sender: Any) -> None:
        parameters, wanted = RequestParameters.of(request), list(request.requested_output_names())
        self._calls.cancelled.add(parameters.cancelled_tickets)
        if reason := self._service.why_closed():
            raise Failure("UNAVAILABLE", reason)
        if parameters.is_signal:
            longest = np.full((1, 1), self._pooler.longest, np.int32)
            send(sender, [response({"max_model_len": longest}, wanted)], None, closes=True)
            return
        check_parameters(parameters.given)
        rows, call = (
            read_rows(request, POOLING_INPUTS),
            PoolingCall(sender, wanted, parameters.ticket, parameters.origin),
        )
        request_limits.INPUTS.check("the request", len(rows))
        size = sum(text_size(row, row) + 4 * len(row.get("input_ids", ())) for row in rows)
        timeout = parameters.timeout_within(self._options.request_timeout)
        self._loop.admission.enter(places := -(-len(rows) // _INPUTS_A_PLACE), 1)
        start = partial(self._start, call, rows, places, time.monotonic(), timeout)
        if size <= _SHORT_BYTES and len(rows) <= _SHORT_ROWS:
            start()
            return
        try:
            self._lanes.submit(size + len(rows), start)
        except Exception:
            self._loop.admission.leave(places)
            raise

    def _start(
        self, call: PoolingCall, rows: list[Row], places: int, at: float, timeout: float
    ) -> None:
        try:
            if call.ticket in self._calls.cancelled:
                raise Failure("CANCELLED", "the request was cancelled")
            job = read_job(self._pooler, rows)
        except Exception as error:
            self._loop.admission.leave(places)
            self._refuse(call.sender, call.origin, error)
            return
        job.request.arrived_at, job.request.timeout = at, timeout
        job.request.origin = call.origin
        self._calls.open(call, job)
        self._loop.hold(job.request, places)
        self._loop.submit(job.request)

    def _refuse(self, sender: Any, origin: Origin | None, error: Exception) -> None:
        self._service.reports.refused(origin, told := as_error(error))
        send(sender, [], told, closes=True)
