"""One request, and the way back to its client."""

import json
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from headrace.errors import OVERLOADED
from headrace.gateway.errors import ApiError

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    # Or nginx would hold the events back.
    "X-Accel-Buffering": "no",
}
RETRY_SOON = {"Retry-After": "1"}


class Exchange:
    """A stream's status goes with its first event, so that a refusal before that has its own."""

    def __init__(self, request: web.BaseRequest, speaks_triton: bool) -> None:
        self.request, self.speaks_triton = request, speaks_triton
        self.response: web.StreamResponse | None = None

    async def send(self, body: bytes, status: int, headers: Mapping[str, str]) -> None:
        self.response = web.Response(body=body, status=status, headers=headers)
        # So that a retry can reach another replica.
        if status == 503 and not RETRY_SOON.keys() <= headers.keys():
            self.response.force_close()
        await self.response.prepare(self.request)
        await self.response.write_eof()

    async def send_json(self, content: Any, status: int = 200, **headers: str) -> None:
        body = _ENCODER.encode(content).encode()
        await self.send(body, status, {"Content-Type": "application/json", **headers})

    async def send_events(self, raw: bytes) -> None:
        if self.response is None:
            self.response = web.StreamResponse(headers=_STREAM_HEADERS)
            await self.response.prepare(self.request)
        await self.response.write(raw)

    async def send_event(self, content: Any) -> None:
        await self.send_events(f"data: {_ENCODER.encode(content)}\n\n".encode())

    async def fail(self, error: ApiError) -> None:
        status, body = error.for_triton() if self.speaks_triton else error.for_openai()
        if self.response is None:
            headers = RETRY_SOON if error.code == OVERLOADED else {}
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else headers
            await self.send_json(body, status, **headers)
        elif not isinstance(self.response, web.Response):
            await self.send_event(body)
