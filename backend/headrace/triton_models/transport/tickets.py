"""Cancels by name, for the clients whose leaving Triton does not pass on.

The gateway gives each request a random ticket. When its client leaves, it sends the ticket after
it, through the same steps. That may overtake the request, so the steps remember it for a while.
"""

from collections import OrderedDict
from collections.abc import Iterable

_MOST_REMEMBERED = 8192


class CancelledTickets:
    def __init__(self) -> None:
        self._tickets: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, ticket: str) -> bool:
        return ticket in self._tickets

    def add(self, tickets: Iterable[str]) -> None:
        for ticket in tickets:
            self._tickets[ticket] = None
            if len(self._tickets) > _MOST_REMEMBERED:
                self._tickets.popitem(last=False)
