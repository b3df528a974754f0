"""Notices work that has stopped getting anywhere."""

import threading
from collections.abc import Callable

_LOOKS_A_SECOND = 4


class Watchdog:
    def __init__(
        self, progress: Callable[[], object], seconds: int, on_stall: Callable[[], None]
    ) -> None:
        """`progress` gives None while there is no work, else what changes as work gets done."""
        self._progress, self._seconds, self._on_stall = progress, seconds, on_stall
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="headrace-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        # It counts looks and not the clock, so that a pause of the whole machine is no stall.
        before, looks = None, 0
        while not self._closing.wait(1 / _LOOKS_A_SECOND):
            now = self._progress()
            before, looks = now, looks + 1 if now is not None and now == before else 0
            if looks >= self._seconds * _LOOKS_A_SECOND:
                self._on_stall()
                return
