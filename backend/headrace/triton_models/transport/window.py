"""Back-pressure from the detokenizer.

Sending a relay only queues it, so without this a busy engine would fill that queue without end.
Now and then a relay asks for a receipt. The detokenizer works in order, so one receipt confirms
all the relays before it.
"""

import math
from collections.abc import Callable

# Enough to keep the detokenizer busy while a receipt travels, and little for a first token to wait.
SIZE = 128
RECEIPT_EVERY = 32
# A receipt is lost if its request has failed, so a full window asks again this often.
RETRY_SECONDS = 0.1


class Window:
    """Counts the relays that may still be in the queue."""

    def __init__(self, on_backlog: Callable[[int], None]) -> None:
        """A request's first and last relays never wait, so the count can pass the size."""
        self._on_backlog = on_backlog
        self._sent = self._asked = self._confirmed = 0
        self._asked_at = -math.inf

    def room(self, now: float) -> int:
        return max(SIZE - (self._sent - self._confirmed), now >= self.opens_at())

    def opens_at(self) -> float:
        """When a full window has room for one more, if no receipt comes."""
        return self._asked_at + RETRY_SECONDS

    def count(self, now: float) -> int:
        """Notes a relay. Returns the receipt that it should ask for, or 0."""
        self._sent += 1
        is_retry = self._sent - self._confirmed >= SIZE and now >= self.opens_at()
        if self._sent - self._asked < RECEIPT_EVERY and not is_retry:
            return 0
        self._asked, self._asked_at = self._sent, now
        self._on_backlog(self._sent - self._confirmed)
        return self._asked

    def confirm(self, receipt: int) -> None:
        self._confirmed = max(self._confirmed, min(receipt, self._sent))
        self._on_backlog(self._sent - self._confirmed)
