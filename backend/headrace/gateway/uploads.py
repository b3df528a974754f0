"""Reads request bodies, with a bound on each, on all together, and on the time that one takes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from headrace import request_limits
from headrace.errors import OverloadedError
from headrace.gateway.errors import ApiError

_Result = TypeVar("_Result")
MOST_BYTES = 128 * 2**20
# A small body is parsed at once, and has room of its own, which no large upload can take.
_SMALL_BYTES, _ROOM_FOR_SMALL = 2**16, 32 * 2**20
_SILENCE_SECONDS, _UPLOAD_SECONDS = 10, 120


class Uploads:
    def __init__(self) -> None:
        self._bytes = 0
        # One, since a parsed body takes many times its size.
        self._parser = ThreadPoolExecutor(1, "headrace-parser")

    @asynccontextmanager
    async def received(self, request: web.BaseRequest) -> AsyncIterator[bytearray]:
        """The body, decompressed. It counts for as long as Triton may hold it too."""
        _check_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, counted, deadline = bytearray(), 0, time.monotonic() + _UPLOAD_SECONDS
        try:
            while chunk := await _next_chunk(request, deadline):
                _check_size(counted + len(chunk))
                self._take(len(chunk), counted + len(chunk))
                body += chunk
                counted += len(chunk)
            yield body
        finally:
            self._bytes -= counted
            body = bytearray()  # an error's traceback may keep this frame for long

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """For what a request has drawn from the server's own store."""
        self._take(size, size)
        try:
            yield
        finally:
            self._bytes -= size

    def _take(self, more: int, whole: int) -> None:
        if self._bytes + more > MOST_BYTES + _ROOM_FOR_SMALL * (whole <= _SMALL_BYTES):
            raise OverloadedError(f"it holds {MOST_BYTES >> 20} MiB of request bodies")
        self._bytes += more

    async def parsed(
        self, parse: Callable[[bytearray], _Result], body: bytearray, may_grow: bool = False
    ) -> _Result:
        """A large body is parsed on another thread, so that the streams go on meanwhile."""
        if len(body) <= _SMALL_BYTES and not may_grow:
            return parse(body)
        return await asyncio.get_running_loop().run_in_executor(self._parser, parse, body)


def _check_size(size: int) -> None:
    if size > (most := request_limits.BODY.most):
        raise ApiError(f"the body is over {most >> 20} MiB; send less at a time", status=413)


async def _next_chunk(request: web.BaseRequest, deadline: float) -> bytes:
    content = request.content
    try:
        if (chunk := content.read_nowait()) or content.at_eof():
            return chunk
        patience = min(_SILENCE_SECONDS, deadline - time.monotonic())
        return await asyncio.wait_for(content.readany(), patience)
    except asyncio.TimeoutError:
        message = f"the body stopped coming for {_SILENCE_SECONDS} s, or took over"
        raise ApiError(f"{message} {_UPLOAD_SECONDS} s; send it again", status=408) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError("the body is cut short, or does not fit its Content-Encoding") from None
