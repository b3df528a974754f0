"""Makes a flood cheap to refuse, since the time for it is taken from the kernels.

Waking for one refusal costs several times what one more does once the gateway is awake. So a
connection that was refused is not read again until the next tick, together with all the others.
"""

import asyncio

from aiohttp import web

_TICK_SECONDS = 0.05


class Backoff:
    def __init__(self) -> None:
        self._paused: list[asyncio.Transport] = []

    def pause(self, request: web.BaseRequest) -> None:
        transport = request.transport
        # While a body is still coming, aiohttp pauses and resumes by itself.
        if transport is None or not transport.is_reading() or not request.content.is_eof():
            return
        if not self._paused:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._resume)
        transport.pause_reading()
        self._paused.append(transport)

    def _resume(self) -> None:
        while self._paused:
            self._paused.pop().resume_reading()
