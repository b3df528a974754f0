"""Writing large things safely: is there room, and all or nothing."""

import ctypes
import errno
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_log = logging.getLogger(__name__)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_space(folder: Path, needed: int, purpose: str) -> None:
    """Logs what is needed and what will be left. Raises OSError if it does not fit."""
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise OSError(
            f"it needs {_size(needed)} in {folder}, and {_size(free)} is free; make room there"
        )
    _log.info(
        "%s needs %s in %s, and leaves %s", purpose, _size(needed), folder, _size(free - needed)
    )


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives an empty folder beside `target`, which takes its place only if the block succeeds."""
    aside = target.with_name(f".{target.name}.partial")
    aside.mkdir(parents=True, exist_ok=True)
    handle = os.open(aside, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError("another process is writing it; wait for that to end") from None
        try:
            for leftover in aside.iterdir():  # of a writer that was killed
                leftover.unlink()
            if target.exists():
                shutil.copymode(target, aside)
            yield aside
            for written in (*aside.iterdir(), aside):
                _sync(written)
            _swap(aside, target)
            _sync(target.parent)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    finally:
        os.close(handle)


def _swap(new: Path, target: Path) -> None:
    """Puts `new` at `target`. What was there, if anything, ends up at `new`."""
    if not target.exists():
        new.rename(target)
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(code, os.strerror(code), str(target))
    # Network file systems cannot exchange. A kill in between leaves the old one under this name.
    earlier = target.rename(target.with_name(f"{target.name}.earlier"))
    new.rename(target)
    earlier.rename(new)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
