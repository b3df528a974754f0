"""The gateway's view of one engine behind it: its room, its health, and how to call work off."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from headrace.errors import OVERLOADED, SHUTTING_DOWN
from headrace.gateway.errors import ApiError
from headrace.gateway.settings import ServedModel, Settings
from headrace.system.load_board import BoardReader
from headrace.triton_models.contracts.hints import HINTS, Hints
from headrace.triton_models.contracts.tensors import CANCEL_TICKETS, HEALTH_CHECK, TICKET_LENGTH
from headrace_client import AsyncClient, ClientError

_PROBE_PATIENCE_SECONDS, _FIRST_PATIENCE_SECONDS = 0.1, 5
_RETRY_SECONDS, _ABANDONED_SECONDS = 0.02, 30
_TICKETS_A_MESSAGE = 1024


class Ticket:
    """One request's. transport/tickets.py says what it is for."""

    def __init__(self, unanswered: set["Ticket"]) -> None:
        self.name = secrets.token_hex(TICKET_LENGTH // 2)
        # Whether Triton may be at work on it.
        self.is_open = False
        self.is_abandoned = False
        self._unanswered = unanswered
        unanswered.add(self)

    def note_answer(self) -> None:
        self._unanswered.discard(self)


class Served(NamedTuple):
    max_model_len: int | None = None
    # Their names. None if the engine takes no adapters.
    adapters: list[str] | None = None


class Pipeline:
    def __init__(self, settings: Settings, model: ServedModel) -> None:
        self.model = model
        self.client = AsyncClient(settings.triton_url, model.triton_model, settings.api_key)
        self._board = BoardReader(Path(model.load_board), "gateway") if model.load_board else None
        self.is_draining = False
        self._unanswered: set[Ticket] = set()
        self._open = 0
        self._turn = asyncio.Lock()
        self._abandoned: list[str] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cancelling = self._in_background(self._send_cancels())
        self._was_ready = False
        self._probe = self._in_background(self._ask_health())
        self._served = Served()
        self._asking_limits: asyncio.Task[None] | None = None

    def renew(self, task: str) -> None:
        """For a model that Triton has loaded anew."""
        self.model, self._served = replace(self.model, task=task), Served()
        self.client.forget_metadata()

    def check_room(self) -> None:
        """Refuses before any work is spent."""
        if self.is_draining:
            raise ApiError(SHUTTING_DOWN, status=503)
        if self._board:
            self._board.check_room(len(self._unanswered))

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[Ticket]:
        """For a request whose body has come. A ticket that is left open is cancelled."""
        self.check_room()
        ticket = Ticket(self._unanswered)
        self._open += 1
        try:
            # One at a time, so that in a burst the loop still gets round to refusals and health.
            async with self._turn:
                await asyncio.sleep(0)
            yield ticket
        finally:
            self._open -= 1
            ticket.note_answer()
            ticket.is_abandoned = True
            if ticket.is_open:
                self._abandoned.append(ticket.name)
                if self._cancelling.done():
                    self._cancelling = self._in_background(self._send_cancels())

    async def see_through(self, work: Coroutine[Any, Any, None]) -> None:
        """A call to Triton goes on when its client leaves, until the ticket's cancel ends it.

        Triton 2.51 leaks for a call that is cut off.
        """
        task = self._in_background(work)
        try:
            await asyncio.shield(task)
        finally:
            if not task.done():
                timer = asyncio.get_running_loop().call_later(_ABANDONED_SECONDS, task.cancel)
                task.add_done_callback(lambda _: timer.cancel())
                task.add_done_callback(lambda _: task.cancelled() or task.exception())

    async def is_ready(self) -> bool:
        """Under load a probe waits behind the requests, and until it fails the last one counts."""
        if self._probe.done():
            self._probe = self._in_background(self._ask_health())
        probe = self._probe
        while not self.is_draining and not probe.done():
            await asyncio.wait([probe], timeout=_PROBE_PATIENCE_SECONDS)
            if self._was_ready and self._is_busy():
                break
        return self._was_ready and not self.is_draining

    async def served(self) -> Served:
        """The last that the engine has told, if it does not answer soon."""
        if not self._asking_limits or self._asking_limits.done():
            self._asking_limits = self._in_background(self._ask_limits())
        is_settled = self._served.max_model_len and self._served.adapters is None
        patience = _PROBE_PATIENCE_SECONDS if is_settled else _FIRST_PATIENCE_SECONDS
        await asyncio.wait([self._asking_limits], timeout=patience)
        return self._served

    async def takes_adapters(self) -> bool:
        if self.model.task != "generate":
            return False
        return self._served.adapters is not None or (await self.served()).adapters is not None

    def _in_background(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)  # or it could be collected
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        await asyncio.wait([self._cancelling], timeout=1)
        for task in self._tasks:
            task.cancel()
        await self.client.close()

    def _is_busy(self) -> bool:
        load = self._board.read() if self._board else None
        return bool(self._open or (load and (load.room < load.capacity or load.is_fresh)))

    async def _ask_health(self) -> None:
        self._was_ready = await self.client.is_ready()

    async def _ask_limits(self) -> None:
        # As a health check, which no queue refuses.
        signal: dict[str, Any] = {HEALTH_CHECK: "1", HINTS: Hints(query="limits").encode()}
        with suppress(ClientError):
            if await self.client.pools():
                arrays = await self.client.pool(input_ids=[[0]], **signal)
                self._served = Served(int(arrays["max_model_len"].item()))
                return
            told = await self.client.generate(input_ids=[0], **signal)
            self._served = Served(*map(json.loads(told.text).get, Served._fields))

    async def _send_cancels(self) -> None:
        while tickets := self._abandoned[:_TICKETS_A_MESSAGE]:
            error = await self.client.signal({CANCEL_TICKETS: " ".join(tickets)})
            if error and error.code == OVERLOADED:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                del self._abandoned[: len(tickets)]
