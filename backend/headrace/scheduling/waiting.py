"""The order in which waiting sequences are admitted."""

from collections import OrderedDict
from collections.abc import Iterator

from headrace.scheduling.sequence import Sequence


class WaitingQueue:
    """First come, first served. A preempted sequence goes ahead of all that have not run."""

    def __init__(self) -> None:
        self._order: OrderedDict[Sequence, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._order)

    def add(self, sequence: Sequence) -> None:
        self._order[sequence] = None

    def put_back(self, sequence: Sequence) -> None:
        self.add(sequence)
        self._order.move_to_end(sequence, last=False)

    def discard(self, sequence: Sequence) -> None:
        self._order.pop(sequence, None)
