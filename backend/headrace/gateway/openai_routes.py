"""The routes of the OpenAI API."""

import time
from collections.abc import Callable
from contextlib import aclosing, suppress

from headrace.errors import brief
from headrace.gateway.bodies import ChatBody, CompletionBody, Json, json_object, parse
from headrace.gateway.chat import ChatJob
from headrace.gateway.completions import CompletionJob
from headrace.gateway.errors import ApiError
from headrace.gateway.exchange import Exchange
from headrace.gateway.job import Job
from headrace.gateway.pipeline import Pipeline, Ticket
from headrace.gateway.settings import Settings
from headrace.gateway.uploads import Uploads

MODELS = "/v1/models"


class OpenAiRoutes:
    def __init__(self, settings: Settings, pipeline: Pipeline, uploads: Uploads) -> None:
        self._settings, self._pipeline, self._uploads = settings, pipeline, uploads
        self._started_at = int(time.time())

    async def models(self, exchange: Exchange) -> None:
        await exchange.send_json({"object": "list", "data": [self._card("")]})

    async def model(self, exchange: Exchange) -> None:
        await exchange.send_json(self._card(exchange.request.path.removeprefix(MODELS + "/")))

    async def completions(self, exchange: Exchange) -> None:
        await self._answer(exchange, self._completion_job)

    async def chat(self, exchange: Exchange) -> None:
        await self._answer(exchange, self._chat_job)

    async def invocations(self, exchange: Exchange) -> None:
        """SageMaker's one route for both."""
        await self._answer(exchange, self._either_job)

    async def _answer(self, exchange: Exchange, read: Callable[[Json], tuple[str, Job]]) -> None:
        pipeline = self._pipeline
        pipeline.check_room()
        async with self._uploads.received(exchange.request) as raw, pipeline.admitted() as ticket:
            model, job = await self._uploads.parsed(lambda raw: read(json_object(raw)), raw)
            raw.clear()
            await pipeline.see_through(self._send_answers(exchange, job, model, ticket))

    async def _send_answers(self, exchange: Exchange, job: Job, model: str, ticket: Ticket) -> None:
        if ticket.is_abandoned:
            return
        async with aclosing(job.answers(self._pipeline.client, model, ticket)) as answers:
            async for answer in answers:
                ticket.note_answer()
                with suppress(ConnectionResetError):
                    if not ticket.is_abandoned:
                        await (exchange.send_event if job.streams else exchange.send_json)(answer)
        if job.streams and not ticket.is_abandoned:
            await exchange.send_events(b"data: [DONE]\n\n")

    def _either_job(self, given: Json) -> tuple[str, Job]:
        if not given.keys() & {"messages", "prompt"}:
            raise ApiError("the body has neither messages nor prompt; send one of them")
        return self._chat_job(given) if "messages" in given else self._completion_job(given)

    def _completion_job(self, given: Json) -> tuple[str, Job]:
        body = parse(CompletionBody, given)
        return self._known(body.model), CompletionJob(body)

    def _chat_job(self, given: Json) -> tuple[str, Job]:
        body = parse(ChatBody, given)
        return self._known(body.model), ChatJob(body)

    def _known(self, name: str) -> str:
        """Clients of Triton's own OpenAI front end name the Triton model."""
        served = self._settings.model_name
        if name not in ("", served, self._settings.triton_model):
            message = f"model is {brief(name)}, but this server has {served!r}; use that name,"
            message += " or start the server with --served-model-name"
            raise ApiError(message, "model", 404, "model_not_found")
        return name or served

    def _card(self, name: str) -> Json:
        card = {"id": self._known(name), "object": "model", "created": self._started_at}
        return card | {"owned_by": "headrace"}
