"""How full an engine is, in a small shared file, so that other processes can refuse early.

It only saves work: with no board, a request goes on to the engine, which has the last word.
"""

import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from headrace.errors import OverloadedError

SHARED_MEMORY = Path("/dev/shm")
# How the names of a `headrace serve`'s files there begin.
PREFIX_VARIABLE = "_HEADRACE_SHARED_MEMORY"
Refuser = Literal["door", "tokenizer", "unary"]
_REFUSERS = get_args(Refuser)
# A load and when it was posted; then each refuser's count of its refusals.
_LOAD, _COUNT = struct.Struct("3qd"), struct.Struct("q")


class Load(NamedTuple):
    """In sequences."""

    room: int
    # What runs and waits at most, and how much of that waits.
    capacity: int
    queue: int


def board_path(engine: str, prefix: str | None = None) -> Path:
    """Triton's Python processes are all its children, so its id is theirs to share."""
    prefix = prefix or os.environ.get(PREFIX_VARIABLE) or f"headrace_{os.getppid()}_"
    return SHARED_MEMORY / f"{prefix}{engine}_load"


def queue_is_full(queue: int) -> OverloadedError:
    return OverloadedError(f"its queue of {queue} sequences is full")


class BoardWriter:
    """The engine's side."""

    def __init__(self, path: Path) -> None:
        self._path, size = path, _LOAD.size + _COUNT.size * len(_REFUSERS)
        self._memory: mmap.mmap | bytearray = bytearray(size)
        with suppress(OSError):
            path.unlink(missing_ok=True)
            with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
                file.write(_LOAD.pack(1, 2**62, 0, 0).ljust(size, b"\0"))
                file.flush()
                self._memory = mmap.mmap(file.fileno(), size)

    def post(self, load: Load) -> None:
        # In one copy: `pack_into` clears its target first, which a reader would take for full.
        self._memory[: _LOAD.size] = _LOAD.pack(*load, time.monotonic())

    def refused_elsewhere(self) -> int:
        return sum(count for (count,) in _COUNT.iter_unpack(self._memory[_LOAD.size :]))

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()


class BoardReader:
    """It opens the file each time, since a new engine makes a new one."""

    def __init__(self, path: Path, refuser: Refuser) -> None:
        self._path = path
        self._count_at = _LOAD.size + _COUNT.size * _REFUSERS.index(refuser)

    def check_room(self, unanswered: int = 0) -> None:
        """`unanswered` counts the caller's own requests, which may still be on their way."""
        with suppress(OSError, struct.error), self._opened() as file:
            load = Load(*_LOAD.unpack(os.pread(file, _LOAD.size, 0))[:-1])
            if load.room <= 0 or unanswered >= load.capacity:
                (count,) = _COUNT.unpack(os.pread(file, _COUNT.size, self._count_at))
                os.pwrite(file, _COUNT.pack(count + 1), self._count_at)
                raise queue_is_full(load.queue)

    def is_busy(self) -> bool:
        """Whether the engine has requests, or had one within the last second."""
        with suppress(OSError, struct.error), self._opened() as file:
            room, capacity, _, posted_at = _LOAD.unpack(os.pread(file, _LOAD.size, 0))
            return bool(room < capacity or time.monotonic() < posted_at + 1)
        return False

    @contextmanager
    def _opened(self) -> Iterator[int]:
        file = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if os.fstat(file).st_uid != os.geteuid():
                raise PermissionError
            yield file
        finally:
            os.close(file)
