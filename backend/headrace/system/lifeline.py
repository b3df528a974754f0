"""A plain connection between two of our processes, over which each learns that the other is gone.

Nothing else tells. Triton stays healthy when a model's process dies; an idle rank is in no
collective, and NCCL's wait for a dead one has no end.
"""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any

BEAT_SECONDS = 0.5
# Under the stall timeout, which cannot say who is missing.
SILENCE_SECONDS = 6
JOIN_SECONDS = 600
_LONGEST_MESSAGE = 2**20


def greeting() -> dict[str, Any]:
    try:
        return {"headrace": metadata.version("headrace")}
    except metadata.PackageNotFoundError:
        return {"headrace": "not installed"}


class Lifeline:
    """Carries JSON objects, one a line. One end asks twice a second, and the other answers."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._received, self._round = connection, b"", 0
        # Or the end that only answers would wait for ever for a host that has vanished.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for seconds in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, seconds, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS)
        self.own_ip: str = connection.getsockname()[0]
        self.peer_ip: str = connection.getpeername()[0]

    def ask(self, question: dict[str, Any], seconds: float) -> dict[str, Any] | None:
        """The answer, or news that came unasked. None if the other end is silent."""
        self._round += 1
        self.send(question | {"round": self._round})
        # In short waits, so that a pause of the whole machine counts as only one.
        for _ in range(round(seconds / BEAT_SECONDS)):
            answer = self.receive(BEAT_SECONDS)
            if answer and answer.get("round", self._round) == self._round:
                return answer
        return None

    def answer(self, respond: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Until the other end is gone."""
        with suppress(OSError):
            while True:
                question = self.receive(None) or {}
                answer = respond(question)
                if "round" in question:
                    self.send(answer | {"round": question["round"]})

    def send(self, message: dict[str, Any]) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, seconds: float | None) -> dict[str, Any] | None:
        """None if nothing came in time. Raises OSError if the other end is gone."""
        self._connection.settimeout(seconds)
        while b"\n" not in self._received:
            try:
                more = self._connection.recv(65536)
            except TimeoutError as error:
                if error.errno:  # the system's own, which ends the connection
                    raise
                return None
            if not more or len(self._received) > _LONGEST_MESSAGE:
                raise ConnectionError("the connection closed")
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise ConnectionError("the other end is not Headrace") from None

    def close(self) -> None:
        self._connection.close()
