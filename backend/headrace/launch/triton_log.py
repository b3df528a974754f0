"""Reads Triton's log: shows our own lines, and remembers what may explain a failure."""

import json
import re
import time
from collections.abc import Callable

from headrace.triton_models.contracts.tensors import LOG_PREFIX

_ENTRY = re.compile(r"(?P<level>[IWEF])\d{4} \S+ +\d+ \S+\] (?P<message>.*)")
# Triton reports these as errors on every machine without a GPU.
_HARMLESS = re.compile(
    r"CudaDriverHelper|NVML|DCGM|CUDA (device count|memory pool)|pinned (system )?memory"
)
_ALARMING = re.compile(r"error|corrupt|terminate called|invalid pointer", re.IGNORECASE)
_FRESH_SECONDS = 2


class TritonLog:
    def __init__(self, show: Callable[[str], None], verbose: bool) -> None:
        self._show = show
        self._verbose = verbose
        # While starting, an error is held back to be the launcher's last word.
        self.starting = True
        self._own_error = ""
        self._other_error, self._other_error_at = "", 0.0
        self.has_begun = False

    def read(self, line: str) -> None:
        if self._verbose:
            self._show(line)
        entry = _ENTRY.match(line)
        message = _unquoted(entry["message"]) if entry else line
        self.has_begun |= entry is not None
        is_error = entry is None or entry["level"] in "EF"
        if entry and message.startswith(LOG_PREFIX):
            message = message.removeprefix(LOG_PREFIX)
            if is_error and self.starting:
                self._own_error = self._own_error or message
            elif not self._verbose:
                self._show(message)
        elif line.startswith("WARNING: the GPU") and not self._verbose:  # from another rank
            self._show(line)
        elif is_error and message.strip() and not _HARMLESS.search(message):
            self._note(message.strip().splitlines()[0], from_triton=entry is not None)

    def cause(self, what_happened: str) -> str:
        if self._own_error:
            return self._own_error
        last = f": {self._other_error}" if self._has_fresh_error() else ""
        return what_happened + last + ("" if self._verbose else " (--verbose shows Triton's log)")

    def _note(self, message: str, from_triton: bool) -> None:
        # Lines outside the log's format are mostly tables, unless they are all there is.
        if from_triton or (not self._has_fresh_error() and _ALARMING.search(message)):
            self._other_error, self._other_error_at = message, time.monotonic()

    def _has_fresh_error(self) -> bool:
        """Once it serves, an error that it outlived is not why it ended."""
        is_fresh = self.starting or time.monotonic() < self._other_error_at + _FRESH_SECONDS
        return bool(self._other_error) and is_fresh


def _unquoted(message: str) -> str:
    try:
        return str(json.loads(message))
    except ValueError:
        return message
