"""Bounds the queue. It answers on the caller's thread, so that a refusal waits for no step."""

import threading

from headrace.errors import InvalidRequestError, OverloadedError


class Admission:
    def __init__(self, most_running: int, most_queued: int) -> None:
        self._most_running, self._most_queued = most_running, most_queued
        # Requests that run, or that are likely to at the next step.
        self._places = most_running
        self._lock = threading.Lock()
        self.open = self.refused = 0

    def enter(self, count: int) -> None:
        """Lets in all of a batch's requests, or none. Each must `leave` once."""
        if count > (most := self._most_running + self._most_queued):
            raise InvalidRequestError(
                f"the batch has {count} prompts, but this server holds {most} at once;"
                " send fewer, or raise --max-queued-requests"
            )
        with self._lock:
            if self.open + count > self._places + self._most_queued:
                self.refused += count
                raise OverloadedError(f"its queue of {self._most_queued} requests is full")
            self.open += count

    def leave(self, count: int) -> None:
        with self._lock:
            self.open -= count
            if not self.open:
                self._places = self._most_running

    def learn(self, running: int, is_full: bool) -> None:
        """From a step. The cache, or a request's `n`, may be what leaves others waiting."""
        self._places = running if is_full else self._most_running
