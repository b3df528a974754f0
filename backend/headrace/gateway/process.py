"""The gateway's process under `headrace serve`. launch/gateway_process.py is the launcher's side.

Its standard input is a connection to the launcher. It ends when that closes.
"""

import json
import socket
import sys
import time
from contextlib import suppress

from pydantic import TypeAdapter

from headrace.gateway.server import GatewayServer
from headrace.gateway.settings import Settings
from headrace.system.logs import log_to_standard_output


def main() -> None:
    log_to_standard_output()
    launcher = socket.socket(fileno=sys.stdin.fileno())
    orders = map(json.loads, launcher.makefile())
    first = next(orders)
    settings = TypeAdapter(Settings).validate_python(first["settings"])
    openai, http = (
        first[name] and socket.socket(fileno=first[name]) for name in ("openai", "http")
    )
    with GatewayServer(settings, openai, http) as server, suppress(OSError):
        launcher.sendall(b"\n")
        for order in orders:
            server.drain(time.monotonic() + order["drain_seconds"])
            launcher.sendall(b"\n")


if __name__ == "__main__":
    main()
