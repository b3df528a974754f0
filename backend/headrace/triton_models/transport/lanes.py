"""Keeps long work from holding up short work, by giving each size threads of its own."""

import bisect
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from headrace.errors import OverloadedError
from headrace.system import allocator

_MOST_WAITING_BYTES, _LARGE_BYTES = 2**26, 2**16
# Within a lane, work counts as having come this much later for its size. So shorter work passes
# it, but not for ever.
_BYTES_A_SECOND = 2**14


class Lanes:
    def __init__(self, boundaries: Sequence[int], threads: int, what_waits: str) -> None:
        """Work of a size above a boundary goes into the next lane."""
        self._boundaries, self._what_waits = boundaries, what_waits
        lanes = range(len(boundaries) + 1)
        self._threads = [ThreadPoolExecutor(threads, f"headrace-lane-{lane}") for lane in lanes]
        self._queues: list[list[tuple[float, int, int, Callable[[], None]]]] = [[] for _ in lanes]
        self._bytes = [0 for _ in lanes]
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return any(self._bytes)

    def submit(self, size: int, work: Callable[[], None]) -> None:
        lane, turn = bisect.bisect_left(self._boundaries, size), time.monotonic()
        with self._lock:
            if self._bytes[lane] + size > _MOST_WAITING_BYTES:
                raise OverloadedError(f"too many {self._what_waits}")
            self._bytes[lane] += size
            entry = (turn + size / _BYTES_A_SECOND, next(self._numbers), size, work)
            heapq.heappush(self._queues[lane], entry)
        self._threads[lane].submit(self._run_next, lane)

    def close(self) -> None:
        for threads in self._threads:
            threads.shutdown()

    def _run_next(self, lane: int) -> None:
        with self._lock:
            _, _, size, work = heapq.heappop(self._queues[lane])
        try:
            work()
        finally:
            with self._lock:
                self._bytes[lane] -= size
                is_last = not self._bytes[lane]
            if is_last and size > _LARGE_BYTES:
                allocator.release_free_memory()
