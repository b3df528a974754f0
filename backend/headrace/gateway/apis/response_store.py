"""Keeps recent responses in memory, for `previous_response_id`.

Each holds only its own turn, and names the one before, so that a long chain takes linear room.
"""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from headrace import request_limits
from headrace.errors import about, brief
from headrace.gateway.bodies import Json
from headrace.gateway.errors import ApiError

MOST_BYTES = 64 * 2**20
# What Python takes for an entry beside its texts.
_OVERHEAD = 512


class _Stored(NamedTuple):
    previous: str | None
    # As JSON, which takes far less room than the objects: its input and output items, and itself.
    items: bytes
    response: bytes

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response) + _OVERHEAD


class ResponseStore:
    """For any thread. What was used longest ago goes first."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._entries: OrderedDict[str, _Stored] = OrderedDict()
        self._room, self._lock = most_bytes, threading.Lock()

    def add(self, response: Json, given: list[Json]) -> None:
        texts = (
            json.dumps(each, ensure_ascii=False).encode()
            for each in ([*given, *response["output"]], response)
        )
        entry = _Stored(response["previous_response_id"], *texts)
        if entry.size > request_limits.PROMPT.most:  # it would push many others out
            return
        with self._lock:
            self._entries[response["id"]] = entry
            self._room -= entry.size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1].size

    def response(self, name: str, field: str) -> bytes:
        with self._lock:
            return self._used(name, name, field).response

    def remove(self, name: str) -> None:
        with self._lock:
            self._room += self._used(name, name, "response_id").size
            del self._entries[name]

    def history(self, name: str) -> list[bytes]:
        """The items of each turn up to that one."""
        turns: list[bytes] = []
        step: str | None = name
        with self._lock:
            while step:
                step, items, _ = self._used(step, name, "previous_response_id")
                turns.append(items)
        with about("previous_response_id"):
            request_limits.PROMPT.check("the history", sum(map(len, turns)), "start a new one")
        return turns[::-1]

    def _used(self, name: str, asked: str, field: str) -> _Stored:
        if name not in self._entries:
            which = "that response" if name == asked else "an earlier response of its conversation"
            message = f"{field} is {brief(asked)}, but {which} is not stored, or no longer;"
            code = "previous_response_not_found" if field == "previous_response_id" else None
            raise ApiError(f"{message} send the whole conversation as input", field, 404, code)
        self._entries.move_to_end(name)
        return self._entries[name]
