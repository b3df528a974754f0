"""Bounds the queue. It answers on the caller's thread, so that a refusal waits for no step."""

import threading
from collections.abc import Callable

from headrace.system.load_board import queue_is_full


class Admission:
    """It counts sequences, so a request with `n` of them takes so many places."""

    def __init__(self, most_running: int, most_queued: int, on_change: Callable[..., None]) -> None:
        self._most_running, self._most_queued = most_running, most_queued
        self._capacity = most_running + most_queued
        self._on_change = on_change
        # Sequences that run, or that are likely to at the next step.
        self._places = most_running
        self._lock = threading.Lock()
        self.open = self.refused = 0
        self._post()

    def enter(self, sequences: int, prompts: int, held: int = 0) -> None:
        """Lets in all of them, or none. They have `held` places already, and each must `leave`."""
        with self._lock:
            others = self.open - held
            fits = others + sequences <= self._places + self._most_queued
            # More than could ever fit get in when nobody waits.
            if not fits and (sequences <= self._capacity or others >= self._places):
                self.refused += prompts
                raise queue_is_full(self._most_queued)
            self.open = others + sequences
            self._post()

    def leave(self, sequences: int) -> None:
        with self._lock:
            self.open -= sequences
            if not self.open:
                self._places = self._most_running
            self._post()

    def learn(self, running: int, is_full: bool) -> None:
        """From a step. The cache may be what leaves others waiting."""
        places = max(running, 1) if is_full else self._most_running
        if places != self._places:
            with self._lock:
                self._places = places
                self._post()

    def _post(self) -> None:
        room = self._places + self._most_queued - self.open
        self._on_change(room=room, capacity=self._capacity, queue=self._most_queued)
