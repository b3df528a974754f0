"""The order in which waiting sequences are admitted."""

from collections import OrderedDict
from collections.abc import Iterator

from headrace.scheduling.sequence import Sequence

# After this many have passed the longest waiter, it is next, whatever its priority.
MOST_PASSES = 3

_Line = OrderedDict[Sequence, None]


class WaitingQueue:
    """Preempted sequences first. Then the lowest priority number, and of equals the earliest."""

    def __init__(self) -> None:
        self._preempted: _Line = OrderedDict()
        self._by_arrival: _Line = OrderedDict()
        self._by_priority: dict[int, _Line] = {}
        self._passes = 0

    def __iter__(self) -> Iterator[Sequence]:
        """The order if each is admitted in turn."""
        yield from self._preempted
        if not self._by_arrival:  # as in most steps
            return
        given, passes = set[Sequence](), self._passes
        urgent = (each for _, line in sorted(self._by_priority.items()) for each in line)
        for longest in self._by_arrival:
            while longest not in given:
                sequence = longest if passes >= MOST_PASSES else next(urgent)
                if sequence not in given:
                    given.add(sequence)
                    passes = 0 if sequence is longest else passes + 1
                    yield sequence

    def add(self, sequence: Sequence) -> None:
        self._by_arrival[sequence] = None
        self._by_priority.setdefault(sequence.priority, OrderedDict())[sequence] = None

    def put_back(self, sequence: Sequence) -> None:
        self._preempted[sequence] = None
        self._preempted.move_to_end(sequence, last=False)

    def admit(self, sequence: Sequence) -> None:
        if sequence in self._by_arrival:
            self._passes = 0 if sequence is next(iter(self._by_arrival)) else self._passes + 1
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._preempted.pop(sequence, None)
        if sequence in self._by_arrival:
            line = self._by_priority[sequence.priority]
            del self._by_arrival[sequence], line[sequence]
            if not line:
                del self._by_priority[sequence.priority]
