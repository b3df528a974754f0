"""The decoupled model that runs the in-flight batching loop: token ids in, token ids out."""

from functools import partial
from typing import Any

from headrace.engine.core import Engine
from headrace.engine.input_processor import InputProcessor
from headrace.engine.startup.engine import build_engine
from headrace.models.pooling import refuse_a_pooler
from headrace.options import EngineOptions
from headrace.store.source import Source
from headrace.system import allocator
from headrace.triton_models.contracts.parameters import RequestParameters, origin_of
from headrace.triton_models.contracts.tensors import CANCEL_KEY, ENGINE_INPUTS
from headrace.triton_models.multi_lora import with_listed_adapters
from headrace.triton_models.queries import answer_query
from headrace.triton_models.request_handler import RequestHandler
from headrace.triton_models.service import Service
from headrace.triton_models.startup import loading, placed
from headrace.triton_models.transport.arrays import read_rows
from headrace.triton_models.transport.call import OpenCalls, TritonCall
from headrace.triton_models.transport.errors import as_error
from headrace.triton_models.transport.lifeline import answer_launcher
from headrace.triton_models.transport.outbox import Outbox
from headrace.triton_models.transport.stream_delay import StreamDelay


class EngineModel:
    def initialize(self, args: dict[str, str]) -> None:
        answer_launcher(args["model_name"], lambda phase: self._service.status(phase))
        allocator.stop_being_thrifty()
        with loading(args) as parameters:
            options = with_listed_adapters(EngineOptions.from_parameters(parameters), args)
            self._processor, engine = self.build_engine(*placed(options, args))
            self._processor.warm_up()
            self._service: Service = (service := Service(args, options))
            outbox = Outbox(
                StreamDelay.of(options, engine.vitals.shares_cores),
                cancel=service.cancel,
                # Whoever has seen a request end finds it in the metrics.
                before_last=service.metrics.publish,
                on_backlog=lambda relays: service.board.post(backlog=relays),
            )
            service.start(engine, outbox)
        self._calls = OpenCalls()
        self._handler = RequestHandler(options, self._processor, service.loop, outbox)

    def build_engine(
        self, options: EngineOptions, gpu: int | None
    ) -> tuple[InputProcessor, Engine]:
        refuse_a_pooler(Source.fetch(options), "write its Triton model with `headrace repository`")
        return build_engine(options, gpu)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = TritonCall(request, self._service.cancel, self._calls)
            try:
                self._accept(request, call)
            except Exception as error:  # raised from here, it would leave the request open
                call.on_refusal = partial(self._service.reports.refused, origin_of(request))
                call.close(as_error(error))

    def is_ready(self) -> bool:
        """Triton asks from release 26.03 on, and then before every call between models too.

        So it stays true while draining, or cancels would no longer get through.
        """
        return self._service.failure() is None

    def finalize(self) -> None:
        self._service.close(self._handler.close)

    def _accept(self, request: Any, call: TritonCall) -> None:
        rows = read_rows(request, ENGINE_INPUTS)
        if CANCEL_KEY.name in rows[0]:
            self._calls.cancel(rows[0][CANCEL_KEY.name].split())
            call.close()
            return
        parameters = RequestParameters.of(request)
        if not parameters.is_signal:
            call.on_refusal = partial(self._service.reports.refused, parameters.origin)
            board = self._service.board
            board.post(arrivals=board.load.arrivals + 1)
        self._calls.cancel(parameters.cancelled_tickets, remember=True)
        if parameters.is_signal and parameters.hints.query == "limits":
            call.tell(answer_query("limits", (), self._processor))
        elif (reason := self._service.why_closed()) or parameters.is_signal:
            call.close(("UNAVAILABLE", reason) if reason else None)
        else:
            self._calls.add(call, parameters.ticket)
            self._handler.receive(call, rows, parameters)
