"""A detokenizer instance's end of its line to an engine. lines.py says what that is for."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client
from typing import Protocol

from headrace.triton_models.transport.relay import Heard, Relay, decode_batch, line_address


class Answer(Protocol):
    """A request that is kept open."""

    def take(self, relay: Relay) -> bool:
        """Closes it if the relay has no `call`. Returns whether the call is of any further use."""


class LineEnd:
    def __init__(self, name: str, on_end: Callable[[], object]) -> None:
        self._connection = Client(line_address(name), "AF_UNIX")
        self._on_end = on_end
        # By the call's key. None once the line has ended.
        self._answers: dict[str, Answer] | None = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._read, name="headrace-line", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return bool(self._answers)

    def keep(self, call: str, answer: Answer) -> None:
        with self._lock:
            if self._answers is None or call in self._answers:
                raise ConnectionError
            self._answers[call] = answer

    def reply(self, reply: Heard | int) -> None:
        with self._lock, suppress(OSError):  # the reader sees the line end
            self._connection.send_bytes(json.dumps(reply).encode())

    def _read(self) -> None:
        answers = self._answers
        assert answers is not None
        try:
            with suppress(OSError, EOFError):
                while True:
                    batch = decode_batch(self._connection.recv_bytes())
                    for call, relay in batch:
                        if not answers[call].take(relay):
                            self.reply(Heard(call, is_heartbeat=False, is_cancelled=True))
                        if not relay.call:
                            del answers[call]
                    self.reply(len(batch))
        finally:
            with self._lock:
                self._answers = None
                self._connection.close()
            self._on_end()
            for answer in answers.values():
                answer.take(Relay("", error=("UNAVAILABLE", "the engine has stopped"), last=True))
