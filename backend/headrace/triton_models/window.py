"""Back-pressure from the detokenizer.

Sending a relay only queues it, so without this a busy engine would fill that queue without end.
Now and then a relay asks for a receipt. The detokenizer works in order, so one receipt confirms
all the relays before it.
"""

from collections import deque

# Enough to keep the detokenizer busy while a receipt travels, and little for a first token to wait.
SIZE = 128
RECEIPT_EVERY = 32
# A receipt is lost if its request has failed. This also means that light traffic asks for none.
FORGET_SECONDS = 0.5


class Window:
    """Counts the relays that may still be in the queue."""

    def __init__(self) -> None:
        self._sent = self._asked = 0
        self._unconfirmed_at: deque[float] = deque()

    def room(self, now: float) -> int:
        while self._unconfirmed_at and self._unconfirmed_at[0] + FORGET_SECONDS <= now:
            self._unconfirmed_at.popleft()
        return max(0, SIZE - len(self._unconfirmed_at))

    def opens_at(self) -> float:
        """For a window with no room: when there is some again, if no receipt comes."""
        return self._unconfirmed_at[-SIZE] + FORGET_SECONDS

    def count(self, now: float) -> int:
        """Notes a relay. Returns the receipt that it should ask for, or 0."""
        self._sent += 1
        self._unconfirmed_at.append(now)
        if min(self._sent - self._asked, len(self._unconfirmed_at)) < RECEIPT_EVERY:
            return 0
        self._asked = self._sent
        return self._asked

    def confirm(self, receipt: int) -> None:
        while len(self._unconfirmed_at) > max(0, self._sent - receipt):
            self._unconfirmed_at.popleft()
