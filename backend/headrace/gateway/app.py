"""The routes, and the key that guards them."""

import asyncio
import http.client
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace import request_limits
from headrace.errors import SHUTTING_DOWN, InvalidRequestError, brief
from headrace.gateway.bodies import ChatBody, CompletionBody, Generation, Json, parse
from headrace.gateway.chat import ChatJob
from headrace.gateway.completions import CompletionJob
from headrace.gateway.errors import ApiError, as_api_error
from headrace.gateway.job import Job
from headrace.gateway.reply import Reply, json_response
from headrace_client import AsyncClient

# A longer body is parsed on another thread, so that the streams go on meanwhile.
_QUICK_BYTES = 2**16


@dataclass(frozen=True)
class Settings:
    triton_url: str
    triton_model: str
    model_name: str
    api_key: str | None = field(repr=False)
    metrics_address: str | None = None


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started_at = int(time.time())
        self._stopping: asyncio.Future[None]
        self.is_draining = False
        self.app = FastAPI(lifespan=self._connected, openapi_url=None)
        for kind in (ApiError, InvalidRequestError, HTTPException, Exception):
            self.app.add_exception_handler(kind, _error_response)
        self.app.get("/health")(self._health)
        # Its names in NVIDIA's OpenAI front end, and in SageMaker.
        self.app.get("/health/ready")(self._health)
        self.app.api_route("/ping", methods=["GET", "POST"])(self._health)
        guarded = APIRouter(dependencies=[Depends(self._check_key)])
        guarded.get("/v1/models")(self._models)
        guarded.get("/v1/models/{name:path}")(self._model)
        guarded.post("/v1/completions")(self._completions)
        guarded.post("/v1/chat/completions")(self._chat)
        guarded.post("/invocations")(self._invocation)  # SageMaker's one route for both
        if settings.metrics_address:
            guarded.get("/metrics")(self._metrics)
        self.app.include_router(guarded)

    def end_requests(self) -> None:
        """Answers the open ones with an error. For another thread, once the app has started."""
        self._stopping.get_loop().call_soon_threadsafe(self._stopping.set_result, None)

    @asynccontextmanager
    async def _connected(self, _: FastAPI) -> AsyncIterator[None]:
        settings = self._settings
        self._stopping = asyncio.get_running_loop().create_future()
        self._client = AsyncClient(settings.triton_url, settings.triton_model, settings.api_key)
        async with self._client:
            yield

    async def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = self._settings.api_key
        if key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), key.encode())
        ):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _health(self) -> Response:
        self._check_open()
        if not await self._client.is_ready():
            raise ApiError("the engine is not ready; Triton's log says why", status=503)
        return json_response({"status": "ok"})

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": [self._card(self._settings.model_name)]})

    async def _model(self, name: str) -> Response:
        return json_response(self._card(self._known(name)))

    async def _completions(self, request: Request) -> Response:
        return await self._answer(request, self._completion_reply)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, self._chat_reply)

    async def _invocation(self, request: Request) -> Response:
        return await self._answer(request, self._either_reply)

    async def _answer(self, request: Request, reply: Callable[[bytes], Reply]) -> Reply:
        self._check_open()
        raw = await _read(request)
        return reply(raw) if len(raw) <= _QUICK_BYTES else await asyncio.to_thread(reply, raw)

    def _check_open(self) -> None:
        if self.is_draining:
            raise ApiError(SHUTTING_DOWN, status=503)

    def _either_reply(self, raw: bytes) -> Reply:
        return self._chat_reply(raw) if _is_chat(raw) else self._completion_reply(raw)

    def _completion_reply(self, raw: bytes) -> Reply:
        body = parse(CompletionBody, raw)
        return self._reply(self._known(body.model), body, CompletionJob(body))

    def _chat_reply(self, raw: bytes) -> Reply:
        body = parse(ChatBody, raw)
        return self._reply(self._known(body.model), body, ChatJob(body))

    def _metrics(self) -> Response:
        link = http.client.HTTPConnection(str(self._settings.metrics_address), timeout=10)
        try:
            with closing(link):
                link.request("GET", "/metrics")
                return Response(link.getresponse().read(), media_type="text/plain; version=0.0.4")
        except (OSError, http.client.HTTPException):
            raise ApiError("Triton does not answer; its log says why", status=503) from None

    def _reply(self, model: str, body: Generation, job: Job) -> Reply:
        return Reply(job.answers(self._client, model), body.stream, self._stopping)

    def _known(self, name: str) -> str:
        """Clients of Triton's own OpenAI front end name the Triton model."""
        served = self._settings.model_name
        if name not in ("", served, self._settings.triton_model):
            message = f"model is {brief(name)}, but this server has {served!r}; use that name,"
            message += " or start the server with --served-model-name"
            raise ApiError(message, "model", 404, "model_not_found")
        return name or served

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started_at, "owned_by": "headrace"}


async def _read(request: Request) -> bytes:
    body, most = bytearray(), request_limits.BODY.most
    too_large = ApiError(f"the body is over {most >> 20} MiB; send less at a time", status=413)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the body was cut short") from None
    return bytes(body)


def _is_chat(raw: bytes) -> bool:
    try:
        given = from_json(raw)
    except ValueError:
        return False  # either route says what is wrong with it
    if not isinstance(given, dict) or not given.keys() & {"messages", "prompt"}:
        raise ApiError("the body has neither messages nor prompt; send one of them")
    return "messages" in given


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {brief(request.url.path)} is not supported; the routes are"
        message += " GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
        error = ApiError(message, status=error.status_code)
    failure = as_api_error(error)
    return json_response(failure.body, failure.status)
