"""Starts, watches and drains the gateway's process. gateway/process.py is its side."""

import json
import os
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


class GatewayProcess:
    """The ports stay with the launcher, so that clients wait while the process is replaced."""

    def __init__(
        self, settings: dict[str, Any], http: socket.socket, openai: socket.socket | None
    ) -> None:
        self._ports = {"http": http.fileno(), "openai": openai.fileno() if openai else None}
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.stop()
        self._link, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "headrace.gateway.process"],
                stdin=theirs.fileno(),
                pass_fds=list(filter(None, self._ports.values())),
                env=allocator.THRIFTY | os.environ,
                cwd="/",  # the user's files must not shadow our imports
                start_new_session=True,  # so that Ctrl-C reaches only the launcher
            )
        # Not as arguments, where the key would show.
        if not self._tell({"settings": self._settings, **self._ports}, None):
            raise LaunchError("the gateway could not start")

    def failure(self) -> str | None:
        status = self._process.poll() if self._process else None
        return None if status is None else f"the gateway {how_it_ended(status)}"

    def drain(self, deadline: float) -> None:
        """Refuses new requests, and waits for the open ones until the deadline."""
        seconds = max(0.0, deadline - time.monotonic())
        self._tell({"drain_seconds": seconds}, seconds + _STOP_SECONDS)

    def stop(self) -> None:
        if process := self._process:
            self._link.close()
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
            finally:  # also after a second Ctrl-C
                process.kill()
                process.wait()

    def _tell(self, order: dict[str, Any], patience: float | None) -> bool:
        """Whether it was carried out."""
        try:
            self._link.settimeout(patience)
            self._link.sendall(json.dumps(order).encode() + b"\n")
            return bool(self._link.recv(1))
        except OSError:
            return False
