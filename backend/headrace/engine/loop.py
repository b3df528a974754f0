"""Runs an engine on a thread of its own, so that requests join and leave at every step."""

import gc
import logging
import queue
import threading
from collections.abc import Callable

from headrace.engine.core import Engine, Latencies, Stats
from headrace.engine.request import Abort, Event, Request
from headrace.errors import first_line

_log = logging.getLogger(__name__)
_SHUTDOWN = "the engine is shutting down"


class EngineLoop:
    """`report` is called on the loop's thread after every change, and must not block."""

    def __init__(
        self, engine: Engine, report: Callable[[list[Event], Stats, Latencies], None]
    ) -> None:
        # Or every full collection would walk torch and transformers, and stall all streams.
        gc.freeze()
        self._engine = engine
        self._report = report
        self._failure: str | None = None
        self._inbox: queue.SimpleQueue[Request | Abort | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="headrace-engine", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        """Why the engine can no longer serve, if so."""
        return self._failure or self._engine.failure()

    def submit(self, request: Request) -> None:
        self._inbox.put(request)

    def cancel(self, request: Request) -> None:
        self._inbox.put(Abort(request, "cancelled", "the request was cancelled"))

    def close(self) -> None:
        """Ends the open requests, and waits for the thread."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        engine = self._engine
        self._report([], engine.stats(), Latencies())
        try:
            while self._take_messages():
                if engine.requests:
                    self._report(engine.step(), engine.stats(), engine.latencies)
        except Exception as error:
            _log.exception("the engine has failed")
            self._failure = f"the engine has failed and must be restarted: {first_line(error)}"
            self._refuse_all(self._failure)
            return
        aborts = [Abort(request, "shutdown", _SHUTDOWN) for request in engine.requests.values()]
        events = [event for abort in aborts for event in engine.abort(abort)]
        self._report(events, engine.stats(), Latencies())

    def _take_messages(self) -> bool:
        """Applies what has come in, waiting if the engine is idle. False means close."""
        events: list[Event] = []
        messages = [] if self._engine.requests else [self._inbox.get()]
        messages += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for message in messages:
            if isinstance(message, Request):
                self._engine.add(message)
            elif message is not None:
                events += self._engine.abort(message)
        if messages:
            self._report(events, self._engine.stats(), Latencies())
        return None not in messages

    def _refuse_all(self, message: str) -> None:
        """The engine's state cannot be trusted any more, but nobody may be left waiting."""
        aborts: list[Event] = [
            Abort(each, "error", message) for each in self._engine.requests.values()
        ]
        self._report(aborts, Stats(), Latencies())
        while (received := self._inbox.get()) is not None:
            if isinstance(received, Request):
                self._report([Abort(received, "error", message)], Stats(), Latencies())
