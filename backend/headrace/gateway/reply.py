"""Sends a job's answers, and gives the job up when its client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from headrace.errors import SHUTTING_DOWN
from headrace.gateway.bodies import Json
from headrace.gateway.errors import ApiError, as_api_error

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    # So that a retry can reach another replica.
    503: {"connection": "close"},
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx would hold the events back.
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Json, status: int = 200) -> Response:
    return Response(_ENCODER.encode(content), status, _HEADERS.get(status), "application/json")


class Reply(Response):
    """Sends no status until the first answer is there, so that a refusal gets its own."""

    def __init__(
        self, answers: AsyncGenerator[Json, None], streams: bool, stopping: "asyncio.Future[None]"
    ) -> None:
        super().__init__()
        self._answers, self._streams, self._stopping = answers, streams, stopping
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._send_answers(scope, receive, send))
        # The body has been read, so the next message is the disconnection.
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, departure, self._stopping), return_when="FIRST_COMPLETED")
        finally:
            work.cancel()
            departure.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            failure = work.result()
        elif self._stopping.done():
            failure = ApiError(SHUTTING_DOWN, status=503)
        else:
            return
        if failure and self._has_begun:
            await send({"type": "http.response.body", "body": _event(failure.body)})
        elif failure:
            await json_response(failure.body, failure.status)(scope, receive, send)

    async def _send_answers(self, scope: Scope, receive: Receive, send: Send) -> ApiError | None:
        try:
            async with aclosing(self._answers) as answers:
                if not self._streams:
                    await json_response(await anext(answers))(scope, receive, send)
                    return None
                async for chunk in answers:
                    await self._send_event(send, _event(chunk), more=True)
            await self._send_event(send, b"data: [DONE]\n\n", more=False)
        except Exception as error:
            return as_api_error(error)
        return None

    async def _send_event(self, send: Send, event: bytes, more: bool) -> None:
        if not self._has_begun:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._has_begun = True
        await send({"type": "http.response.body", "body": event, "more_body": more})


def _event(content: Json) -> bytes:
    return f"data: {_ENCODER.encode(content)}\n\n".encode()
