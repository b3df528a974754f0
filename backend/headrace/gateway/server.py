"""Runs the gateway on a thread, which leaves signals to the command that started it."""

import socket
import threading
import time
from typing import NoReturn

import uvicorn

from headrace.errors import LaunchError
from headrace.gateway.app import Gateway, Settings

_STOP_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
# A client that takes no byte for this long loses its connection, and so its request.
STALLED_READER_SECONDS = 30


class GatewayServer:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._gateway = Gateway(settings)
        config = uvicorn.Config(
            self._gateway.app,
            log_config=None,
            log_level="error",
            access_log=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_STOP_SECONDS,
        )
        self._server = uvicorn.Server(config)
        # Connections inherit these. Without the first, a body waits for its head's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALLED_READER_SECONDS
        )
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)

    def __enter__(self) -> "GatewayServer":
        self._thread.start()
        while not self._server.started:
            self._thread.join(0.01)
            if not self._thread.is_alive():
                raise LaunchError("the gateway could not start")
        return self

    def watch(self) -> NoReturn:
        while self._thread.is_alive():  # an interrupted `join` would take the thread for ended
            time.sleep(1)
        raise LaunchError("the gateway has stopped")

    def refuse_new_requests(self) -> None:
        self._gateway.is_draining = True

    def drain(self, deadline: float) -> None:
        """Refuses new requests, and waits for the open ones until the deadline."""
        self.refuse_new_requests()
        while self._server.server_state.tasks and time.monotonic() < deadline:
            time.sleep(0.05)

    def __exit__(self, *_: object) -> None:
        if self._thread.is_alive():
            self._gateway.end_requests()
        self._server.should_exit = True
        self._thread.join(_STOP_SECONDS)
