"""Holds a request back until its adapter is in a slot. The scheduler sees it only then.

Adapters get slots in the order that they were asked for. For each that waits, the slot that has
gone longest without a new request takes no later ones, and so empties. Files are read on another
thread, while steps go on.
"""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from headrace.engine.adapters.registry import Adapter
from headrace.engine.request import Abort, Request
from headrace.errors import first_line
from headrace.models.adapters import AdapterHost

# A slot may have a request that never ends. So each time that this many requests have passed a
# waiting adapter, one more slot is closed.
MOST_PASSES = 16
_IDLE_SECONDS = 0.02


@dataclass(eq=False)
class _Slot:
    number: int
    adapter: Adapter | None = None
    reading: Future[Any] | None = None
    users: set[Request] = field(default_factory=set)


class AdapterGate:
    def __init__(self, host: AdapterHost, slots: int) -> None:
        self._host, self._reader = host, ThreadPoolExecutor(1, "headrace-adapters")
        # The one that last took a request is last.
        self._slots = [_Slot(number) for number in range(slots)]
        self.waiting: dict[Request, Adapter] = {}
        self._passes = 0
        # Times that an adapter has been put into a slot.
        self.loads = 0

    def enter(self, request: Request, adapter: Adapter) -> None:
        self.waiting[request] = adapter

    def leave(self, request: Request) -> None:
        self.waiting.pop(request, None)
        for slot in self._slots:
            slot.users.discard(request)

    def advance(self, is_idle: bool) -> tuple[list[Request], list[Abort]]:
        """The requests that may run now, and those whose adapter could not be read."""
        if is_idle:
            reading = [slot.reading for slot in self._slots if slot.reading]
            wait(reading, _IDLE_SECONDS, FIRST_COMPLETED)
        filled = [slot for slot in self._slots if slot.reading and slot.reading.done()]
        aborts = [abort for slot in filled for abort in self._fill(slot)]
        admitted, homeless = self._admit(filled)
        if not homeless:
            self._passes = 0
        self._start_reading(homeless)
        return admitted, aborts

    def _fill(self, slot: _Slot) -> list[Abort]:
        reading, slot.reading, adapter = slot.reading, None, slot.adapter
        assert reading and adapter
        try:
            self._host.fill(slot.number, adapter.id, reading.result())
        except Exception as error:
            slot.adapter = None
            failed = [request for request, own in self.waiting.items() if own is adapter]
            for request in failed:
                del self.waiting[request]
            return [Abort(request, "error", first_line(error)) for request in failed]
        self.loads += 1
        return []

    def _admit(self, filled: list[_Slot]) -> tuple[list[Request], list[Adapter]]:
        """Gives also the adapters that lack a slot, in the order of their first requests."""
        places = {slot.adapter: (age, slot) for age, slot in enumerate(self._slots)}
        admitted, homeless = [], dict[Adapter, None]()
        for request, adapter in list(self.waiting.items()):
            if adapter not in places:
                homeless[adapter] = None
                continue
            age, slot = places[adapter]
            closed = homeless and age < len(homeless) + self._passes // MOST_PASSES
            # One that has just been read takes all who waited for it.
            if not slot.reading and (not closed or slot in filled):
                self._passes += bool(homeless)
                del self.waiting[request]
                slot.users.add(request)
                self._touch(slot)
                admitted.append(request)
        return admitted, list(homeless)

    def _start_reading(self, adapters: list[Adapter]) -> None:
        wanted = set(self.waiting.values())
        free = [slot for slot in self._slots if not slot.users and not slot.reading]
        free.sort(key=lambda slot: slot.adapter in wanted)
        for adapter, slot in zip(adapters, free, strict=False):
            slot.adapter, slot.reading = adapter, self._reader.submit(self._packed, adapter)
            self._touch(slot)
            self._passes = 0

    def _packed(self, adapter: Adapter) -> Any:
        return self._host.pack(adapter.read())

    def _touch(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        self._slots.append(slot)
