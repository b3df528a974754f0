"""Starts, watches and drains the gateway's processes. gateway/process.py is their side."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from headrace.errors import LaunchError
from headrace.launch.exits import how_it_ended
from headrace.system import allocator

_STOP_SECONDS = 5


class GatewayProcesses:
    """The ports stay with the launcher, so that clients wait while the processes are replaced."""

    def __init__(
        self,
        settings: dict[str, Any],
        http: socket.socket,
        openai: socket.socket | None,
        count: int,
    ) -> None:
        self._ports = {"http": http.fileno(), "openai": openai.fileno() if openai else None}
        self._settings, self._count = settings, count
        self._running: list[tuple[subprocess.Popen[bytes], socket.socket]] = []

    def start(self) -> None:
        self.stop()
        for _ in range(self._count):
            self._running.append(self._spawn())
        store = {"name": secrets.token_hex(16), "key": secrets.token_hex(16)}
        for number, (_, link) in enumerate(self._running):
            shared = store | {"is_here": number == 0} if self._count > 1 else None
            settings = self._settings | {"shared_store": shared}
            # Not as arguments, where the keys would show.
            if not _tell([link], {"settings": settings, **self._ports}, None):
                raise LaunchError("the gateway could not start")

    def failure(self) -> str | None:
        statuses = (process.poll() for process, _ in self._running)
        return next((f"the gateway {how_it_ended(s)}" for s in statuses if s is not None), None)

    def drain(self, deadline: float) -> None:
        """Refuses new requests, and waits for the open ones until the deadline."""
        seconds = max(0.0, deadline - time.monotonic())
        links = [link for _, link in self._running]
        _tell(links, {"drain_seconds": seconds}, seconds + _STOP_SECONDS)

    def stop(self) -> None:
        running, self._running = self._running, []
        try:
            for _, link in running:
                link.close()
            with suppress(subprocess.TimeoutExpired):
                for process, _ in running:
                    process.wait(_STOP_SECONDS)
        finally:  # also after a second Ctrl-C
            for process, _ in running:
                process.kill()
                process.wait()

    def _spawn(self) -> "tuple[subprocess.Popen[bytes], socket.socket]":
        link, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "headrace.gateway.process"],
                stdin=theirs.fileno(),
                pass_fds=list(filter(None, self._ports.values())),
                env=allocator.THRIFTY | os.environ,
                cwd="/",  # the user's files must not shadow our imports
                start_new_session=True,  # so that Ctrl-C reaches only the launcher
            )
        return process, link


def _tell(links: list[socket.socket], order: dict[str, Any], patience: float | None) -> bool:
    """Whether all have carried it out."""
    try:
        for link in links:
            link.settimeout(patience)
            link.sendall(json.dumps(order).encode() + b"\n")
        return all(link.recv(1) for link in links)
    except OSError:
        return False
