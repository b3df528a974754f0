"""Runs the gateway on a thread, which leaves signals to the command that started it."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from headrace.errors import LaunchError
from headrace.gateway.app import Gateway, Settings

_STOP_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75


@contextmanager
def in_background(settings: Settings, listener: socket.socket) -> Iterator[threading.Thread]:
    gateway = Gateway(settings)
    config = uvicorn.Config(
        gateway.app,
        log_config=None,
        log_level="error",
        access_log=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    server = uvicorn.Server(config)
    # Connections inherit this. Without it, a response's body waits for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                raise LaunchError("the gateway could not start")
        yield thread
    finally:
        if server.started and thread.is_alive():
            gateway.end_requests()
        server.should_exit = True
        thread.join(_STOP_SECONDS)
