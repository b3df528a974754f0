"""Finds each request's route, checks its key, and turns any failure into an answer."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from aiohttp import web

from headrace.errors import OVERLOADED, SHUTTING_DOWN, brief
from headrace.gateway.backoff import Backoff
from headrace.gateway.errors import ApiError, as_api_error
from headrace.gateway.exchange import Exchange
from headrace.gateway.openai_routes import MODELS, OpenAiRoutes
from headrace.gateway.pipeline import Pipeline
from headrace.gateway.settings import Settings
from headrace.gateway.triton_routes import TritonRoutes, needs_no_key
from headrace.gateway.uploads import Uploads


class _Route(NamedTuple):
    answer: Callable[[Exchange], Awaitable[None]]
    methods: tuple[str, ...] = ("GET", "HEAD")
    needs_key: bool = True


class Gateway:
    """Make it inside the event loop that will run it."""

    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key
        self.pipeline, uploads = Pipeline(settings), Uploads()
        openai, own = OpenAiRoutes(settings, self.pipeline, uploads), settings.own_triton
        self._triton = own and TritonRoutes(own, self.pipeline, uploads)
        health = _Route(self._health, needs_key=False)
        self._routes = {
            "/health": health,
            # Its names in NVIDIA's OpenAI front end, and in SageMaker.
            "/health/ready": health,
            "/ping": health._replace(methods=("GET", "HEAD", "POST")),
            MODELS: _Route(openai.models),
            "/v1/completions": _Route(openai.completions, ("POST",)),
            "/v1/chat/completions": _Route(openai.chat, ("POST",)),
            "/invocations": _Route(openai.invocations, ("POST",)),
        }
        self._one_model = _Route(openai.model)
        if self._triton:
            self._routes["/metrics"] = _Route(self._triton.metrics)
        self.open: set[asyncio.Task[Any] | None] = set()
        self._is_ending = False
        self._backoff = Backoff()

    async def handle(
        self, request: web.BaseRequest, has_tritons_routes: bool
    ) -> web.StreamResponse:
        """A client that leaves cancels this task."""
        path, task = request.path, asyncio.current_task()
        is_tritons = has_tritons_routes and (path == "/v2" or path.startswith("/v2/"))
        exchange = Exchange(request, is_tritons)
        self.open.add(task)
        try:
            with suppress(ConnectionResetError):  # the client has left
                if error := await self._outcome(exchange):
                    await exchange.fail(error)
                    if error.code == OVERLOADED:
                        self._backoff.pause(request)
        finally:
            self.open.discard(task)
        return exchange.response if exchange.response is not None else web.Response(status=499)

    def end_requests(self) -> None:
        """Answers the open ones with an error."""
        self._is_ending = self.pipeline.is_draining = True
        for task in filter(None, self.open):
            task.cancel()

    async def close(self) -> None:
        await self.pipeline.close()
        if self._triton:
            await self._triton.close()

    async def _outcome(self, exchange: Exchange) -> ApiError | None:
        try:
            route = self._route(exchange)
            if route.needs_key:
                self._check_key(exchange.request)
            await route.answer(exchange)
        except asyncio.CancelledError:
            if not self._is_ending:
                raise
            return ApiError(SHUTTING_DOWN, status=503)
        except ConnectionResetError:
            raise
        except Exception as error:
            # Its traceback holds the request's body, in a cycle that would wait for the collector.
            return as_api_error(error).with_traceback(None)
        return None

    def _route(self, exchange: Exchange) -> _Route:
        method, path = exchange.request.method, exchange.request.path
        if exchange.speaks_triton and self._triton:
            return _Route(self._triton.answer, needs_key=not needs_no_key(path))
        is_model = path.rstrip("/").startswith(MODELS + "/")
        route = self._one_model if is_model else self._routes.get(path.rstrip("/"))
        if route is None or method not in route.methods:
            message = f"{method} {brief(path)} is not supported; the routes are GET /v1/models,"
            message += " POST /v1/completions and POST /v1/chat/completions"
            raise ApiError(message, status=405 if route else 404)
        return route

    def _check_key(self, request: web.BaseRequest) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer"
            and given.isascii()
            and secrets.compare_digest(given, self._key)
        ):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _health(self, exchange: Exchange) -> None:
        if not await self.pipeline.is_ready():
            not_ready = "the engine is not ready; the server's log says why"
            raise ApiError(SHUTTING_DOWN if self.pipeline.is_draining else not_ready, status=503)
        await exchange.send_json({"status": "ok"})
