"""An engine's loop as a Triton model runs it, with its metrics, reports and status."""

from collections.abc import Callable
from typing import Protocol

from headrace.engine.core import Engine
from headrace.engine.loop import EngineLoop
from headrace.engine.request import Event, Request
from headrace.engine.stats import Latencies, Stats
from headrace.errors import SHUTTING_DOWN
from headrace.options import EngineOptions
from headrace.system.load_board import BoardWriter, board_path
from headrace.triton_models.contracts.tensors import Phase
from headrace.triton_models.metrics import Metrics
from headrace.triton_models.reports import Reports
from headrace.triton_models.transport.lifeline import ModelStatus


class Responder(Protocol):
    """Takes the loop's events to those who asked."""

    @property
    def is_busy(self) -> bool: ...

    @property
    def failure(self) -> str | None: ...

    def post(self, events: list[Event]) -> None: ...

    def close(self) -> None: ...


class Service:
    def __init__(self, args: dict[str, str], options: EngineOptions) -> None:
        self.reports = Reports(args, options)
        self.board = BoardWriter(board_path(args["model_name"]))
        self.metrics = Metrics.of_model(args)
        self._queue, self._is_draining = options.max_queued_requests, False

    def start(self, engine: Engine, responder: Responder) -> None:
        self._responder = responder
        self.loop = EngineLoop(
            engine, self._report, self._queue, self.board.post, self.reports.ended
        )
        self.metrics.count_refused = self._count_refused

    def cancel(self, request: Request) -> None:
        self.loop.cancel(request)

    def failure(self) -> str | None:
        return self.loop.failure or self._responder.failure

    def why_closed(self) -> str | None:
        return SHUTTING_DOWN if self._is_draining else self.failure()

    def status(self, phase: Phase) -> ModelStatus:
        self._is_draining = phase != "serving"
        if phase == "ending":
            self.loop.stop()
        is_busy = bool(self.loop.admission.open or self._responder.is_busy)
        return ModelStatus(is_busy, self.failure())

    def close(self, close_input: Callable[[], None]) -> None:
        """What feeds the loop closes after it, and may still answer its requests."""
        self.loop.close()
        close_input()
        for each in (self._responder, self.metrics, self.reports, self.board):
            each.close()

    def _count_refused(self) -> int:
        return self.loop.admission.refused + self.board.refused_elsewhere()

    def _report(self, events: list[Event], stats: Stats, latencies: Latencies) -> None:
        self.metrics.record(stats, latencies)
        self._responder.post(events)
