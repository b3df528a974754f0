"""The engine's lines to the detokenizer's instances: local sockets, on which relays go in batches.

A relay that passes through the ensemble costs three times what its response does, and could reach
any instance. So the ensemble carries only heartbeats. The instance that gets a call's first one
keeps that request open, and answers on it whatever then comes down its line.
"""

import json
import logging
import math
import os
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Protocol

from headrace.triton_models.transport.relay import Heard, Relay, encode_batch, line_address

_log = logging.getLogger(__name__)
# Relays in a message; and those on a line at most, so that a first token has little to wait for.
BATCH, WINDOW = 32, 64
# For a heartbeat that Triton has dropped, as it does once an ensemble has failed.
PATIENCE_SECONDS = 30
_LOST = Relay("", error=("UNAVAILABLE", "the detokenizer did not answer; try again"), last=True)


class EnsembleCall(Protocol):
    """The request as the ensemble has it."""

    key: str

    def pass_on(self, relay: Relay | None, closes: bool) -> None: ...

    def cancel(self) -> None: ...


@dataclass(eq=False)
class _Line:
    connection: Connection
    waiting: list[tuple[str, Relay]] = field(default_factory=list)
    # Relays that it has been given, and has not yet answered.
    load: int = 0


@dataclass
class _Route:
    call: EnsembleCall
    line: _Line | None = None
    # They wait for the line to be known. The last one also waits for a heartbeat.
    relays: list[Relay] = field(default_factory=list)
    # One heartbeat is on its way at most.
    is_beating: bool = False


class Lines:
    """All but `wake` runs on the outbox's thread."""

    def __init__(self, wake: Callable[[], None], on_backlog: Callable[[int], None]) -> None:
        self._wake, self._on_backlog = wake, on_backlog
        self._name = secrets.token_hex(16)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(line_address(self._name))
        self._listener.listen()
        self._lines: set[_Line] = set()
        self._routes: dict[str, _Route] = {}
        # When to give up each call that has had its last relay.
        self._closing: dict[str, float] = {}
        # A count of answered relays, what became of a heartbeat, or None as the line ends.
        self._replies: deque[tuple[_Line, int | Heard | None]] = deque()
        self._beating = 0
        threading.Thread(target=self._accept, name="headrace-lines", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return bool(self._routes)

    @property
    def due_at(self) -> float:
        return -math.inf if self._closing and self._replies else self._next_deadline()

    def rooms(self) -> Callable[[EnsembleCall], bool]:
        """Says whether a call's line has room for one more relay, and counts that."""
        room = {line: WINDOW - line.load for line in self._lines}

        def take(call: EnsembleCall) -> bool:
            line = route.line if (route := self._routes.get(call.key)) else None
            if line is None or room.get(line, 0) <= 0:
                return False
            room[line] -= 1
            return True

        return take

    def send(self, call: EnsembleCall, relay: Relay, now: float) -> None:
        """A relay with no content is a heartbeat, and one with no `call` is the last."""
        is_new = call.key not in self._routes
        route = self._routes[call.key] = self._routes.get(call.key) or _Route(call)
        is_heartbeat = not (relay.parts or relay.last)
        if (is_new or is_heartbeat) and not route.is_beating:
            route.is_beating, self._beating = True, self._beating + 1
            call.pass_on(Relay("", call=call.key, line=self._name, is_first=is_new), closes=False)
        if not is_heartbeat:
            route.relays.append(relay)
            if not relay.call:
                self._closing[call.key] = now + PATIENCE_SECONDS
            self._forward(route)

    def receive(self, now: float) -> None:
        while self._replies:
            line, reply = self._replies.popleft()
            if isinstance(reply, Heard):
                self._hear(line, reply)
            elif reply is None:
                self._lose(line)
            else:
                line.load -= reply
        while self._next_deadline() <= now:
            route = self._routes[next(iter(self._closing))]
            self._stop_waiting(route)
            if route.line is None:
                self._end(route, _LOST)
            self._forward(route)

    def flush(self) -> None:
        for line in self._lines:
            waiting, line.waiting = line.waiting, []
            with suppress(OSError):  # its reader reports that
                for start in range(0, len(waiting), BATCH):
                    line.connection.send_bytes(encode_batch(waiting[start : start + BATCH]))
        self._on_backlog(self._beating + sum(line.load for line in self._lines))

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for line in self._lines:
            with (
                suppress(OSError),
                socket.fromfd(line.connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as own,
            ):
                own.shutdown(socket.SHUT_WR)

    def _next_deadline(self) -> float:
        return next(iter(self._closing.values()), math.inf)

    def _hear(self, line: _Line, heard: Heard) -> None:
        self._lines.add(line)
        if not (route := self._routes.get(heard.call)):
            if heard.is_first:  # too late, and it would keep its request for ever
                self._give(line, heard.call, _LOST)
            return
        if heard.is_first:
            route.line = line
        if heard.is_cancelled:
            route.call.cancel()
        if heard.is_heartbeat:
            self._stop_waiting(route)
        self._forward(route)

    def _lose(self, line: _Line) -> None:
        self._lines.discard(line)
        line.connection.close()
        for route in self._routes.values():
            if route.line is line:
                route.call.cancel()

    def _stop_waiting(self, route: _Route) -> None:
        self._beating -= route.is_beating
        route.is_beating = False

    def _forward(self, route: _Route) -> None:
        """Triton marks a response as final only if no other step of its ensemble is still open."""
        while route.line and route.relays:
            if not route.relays[0].call:
                if route.is_beating:
                    return
                self._end(route, None)
            self._give(route.line, route.call.key, route.relays.pop(0))

    def _end(self, route: _Route, relay: Relay | None) -> None:
        del self._routes[route.call.key], self._closing[route.call.key]
        try:
            route.call.pass_on(relay, closes=True)
        except Exception:  # one broken call must not take the others' thread with it
            _log.exception("a request could not be closed")

    def _give(self, line: _Line, call: str, relay: Relay) -> None:
        line.waiting.append((call, relay))
        line.load += 1

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as peer:
                    who = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    if struct.unpack("iII", who)[1] == os.geteuid():  # anyone local can connect
                        line = _Line(Connection(peer.detach()))
                        threading.Thread(target=self._read, args=[line], daemon=True).start()

    def _read(self, line: _Line) -> None:
        with suppress(OSError, EOFError):
            while True:
                reply = json.loads(line.connection.recv_bytes())
                heard = None if isinstance(reply, int) else Heard(*reply)
                self._replies.append((line, heard or reply))
                # A plain heartbeat matters only to a call that is closing.
                if not heard or heard.is_first or heard.is_cancelled or self._closing:
                    self._wake()
        self._replies.append((line, None))
        self._wake()
