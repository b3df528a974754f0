"""Keeps long prompts from holding up short ones, by giving each size a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from headrace.errors import OverloadedError

# A tokenizer reads this in a few milliseconds, which is not worth a thread.
SHORT_BYTES = 2**14
_HUGE_BYTES = 2**19
_MOST_WAITING_BYTES = 2**26


class Lanes:
    def __init__(self) -> None:
        # One at a time, since tokenizing takes about a hundred times a text's size.
        self._threads = [ThreadPoolExecutor(1, f"headrace-{name}") for name in ("long", "huge")]
        self._waiting_bytes = [0, 0]
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return any(self._waiting_bytes)

    def submit(self, size: int, work: Callable[[], None]) -> None:
        lane = int(size > _HUGE_BYTES)
        with self._lock:
            if self._waiting_bytes[lane] + size > _MOST_WAITING_BYTES:
                raise OverloadedError("too many long prompts wait for its tokenizer")
            self._waiting_bytes[lane] += size
        self._threads[lane].submit(work).add_done_callback(lambda _: self._done(lane, size))

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def _done(self, lane: int, size: int) -> None:
        with self._lock:
            self._waiting_bytes[lane] -= size
