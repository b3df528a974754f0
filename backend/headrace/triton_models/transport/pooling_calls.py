"""Answers the calls to an embedder or a reranker on a thread, so that no step waits for Triton."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.engine.pooling import Pooler, PoolingJob
from headrace.engine.request import Abort, Event, Request
from headrace.system.request_log import Origin
from headrace.triton_models.contracts.pooling import outputs_of
from headrace.triton_models.transport.arrays import response, send
from headrace.triton_models.transport.errors import as_error
from headrace.triton_models.transport.relay import ABORT_STATUSES
from headrace.triton_models.transport.tickets import CancelledTickets

_log = logging.getLogger(__name__)
_PROBE_SECONDS = 0.25


@dataclass(frozen=True)
class PoolingCall:
    sender: Any
    wanted: list[str]
    ticket: str
    origin: Origin


class PoolingCalls:
    # Its thread outlives any error.
    failure = None

    def __init__(
        self, pooler: Pooler, cancel: Callable[[Request], None], before_answer: Callable[[], None]
    ) -> None:
        self._pooler, self._cancel, self._before_answer = pooler, cancel, before_answer
        self._open: dict[Request, tuple[PoolingCall, PoolingJob]] = {}
        self._endings: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.cancelled = CancelledTickets()
        self._thread = threading.Thread(target=self._run, name="headrace-answers", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def open(self, call: PoolingCall, job: PoolingJob) -> None:
        self._open[job.request] = call, job

    def _is_abandoned(self, call: PoolingCall) -> bool:
        return call.ticket in self.cancelled or bool(call.sender.is_cancelled())

    def post(self, events: list[Event]) -> None:
        for event in events:
            self._endings.put(event)

    def close(self) -> None:
        self._endings.put(None)
        self._thread.join()

    def _run(self) -> None:
        probe_at = 0.0
        while True:
            with suppress(queue.Empty):
                if (event := self._endings.get(timeout=_PROBE_SECONDS)) is None:
                    return
                self._answer(event)
            if time.monotonic() > probe_at:
                for request, (call, _) in list(self._open.items()):
                    if self._is_abandoned(call):
                        self._cancel(request)
                # A look is a round trip to the server's process.
                probe_at = time.monotonic() + _PROBE_SECONDS * (1 + len(self._open) / 100)

    def _answer(self, event: Event) -> None:
        (call, job), answers, error = self._open[event.request], [], None
        try:
            if isinstance(event, Abort):
                error = ABORT_STATUSES[event.reason], event.message
            else:
                answers = [response(outputs_of(self._pooler, job), call.wanted)]
        except Exception as failure:
            error = as_error(failure)
        try:
            self._before_answer()
            send(call.sender, answers, error, closes=True)
        except Exception:  # one broken call must not take the others' thread with it
            _log.exception("a response could not be sent")
        del self._open[event.request]
