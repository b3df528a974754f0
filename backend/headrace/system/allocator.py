"""When memory is freed. glibc keeps what a large request took, in each thread that had one."""

import ctypes
import os
import threading

# For Triton, in which nothing of ours runs: blocks from this size on go back at once.
_THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": "262143", "MALLOC_TRIM_THRESHOLD_": "1048576"}
# Only the first arena can be trimmed on demand.
THRIFTY = _THRESHOLDS | {"MALLOC_ARENA_MAX": "1"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def release_free_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def stop_being_thrifty() -> None:
    """For the engine, which would map its arrays anew in every step. Back to glibc's limits."""
    if _THRESHOLDS.items() <= os.environ.items():
        for name in _THRESHOLDS:
            del os.environ[name]
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**26)


def keep_for_ever(thing: object) -> None:
    """Its destructor never runs: Python ends without unwinding a daemon thread."""
    threading.Thread(target=lambda _: threading.Event().wait(), args=[thing], daemon=True).start()
