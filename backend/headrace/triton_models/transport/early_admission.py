"""Refuses a flood at the ensemble's first step, so that no queue behind it grows without bound."""

import time
from collections import deque

from headrace.errors import OverloadedError
from headrace.system.load_board import BoardReader, Load, queue_is_full

# So many may always be on their way, since streams alone keep the detokenizer's lines full.
_ALWAYS_IN_TRANSIT = 256
# One that has not reached the engine by then never will.
_LOST_SECONDS = 10


class EarlyAdmission:
    def __init__(self, board: BoardReader) -> None:
        self._board = board
        self._load: Load | None = None
        self._passed_at: deque[float] = deque()
        self._refusals = 0

    def look(self) -> None:
        """Before each batch of requests."""
        before, self._load = self._load, self._board.read()
        arrived = len(self._passed_at)
        if before and self._load and self._load.arrivals >= before.arrivals:
            arrived = min(arrived, self._load.arrivals - before.arrivals)
        for _ in range(arrived):
            self._passed_at.popleft()
        while self._passed_at and self._passed_at[0] < time.monotonic() - _LOST_SECONDS:
            self._passed_at.popleft()

    def refusal(self) -> OverloadedError | None:
        if (load := self._load) is None:
            return None
        in_transit = len(self._passed_at) + load.backlog * load.is_fresh
        if load.room > 0 and in_transit < max(load.room, _ALWAYS_IN_TRANSIT):
            return None
        self._refusals += 1
        return queue_is_full(load.queue)

    def note_pass(self) -> None:
        """For any thread."""
        self._passed_at.append(time.monotonic())

    def report(self) -> bool:
        """After each batch. Says whether it refused any."""
        refusals, self._refusals = self._refusals, 0
        if refusals:
            self._board.count_refusals(refusals)
        return refusals > 0
