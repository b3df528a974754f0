"""Ends a client that is about to reach beyond loopback. An exception it would only swallow."""

import os
import sys


def _check(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1", None):
        print(f"the client tried to reach {host}", file=sys.stderr, flush=True)
        os._exit(1)


sys.addaudithook(_check)
