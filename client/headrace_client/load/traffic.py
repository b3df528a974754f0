"""Sends prompts to a server, and notes when their tokens come."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from headrace_client.aio import AsyncClient
from headrace_client.load.prompts import Prompt
from headrace_client.wire import ClientError


@dataclass(frozen=True)
class Level:
    """So many requests, either `concurrency` at once or `rate` a second."""

    requests: int
    concurrency: int | None = None
    rate: float | None = None

    @property
    def load(self) -> float:
        return self.concurrency or self.rate or 0

    def __str__(self) -> str:
        return f"{self.load:g} {'at once' if self.concurrency else 'a second'}"


@dataclass
class Timing:
    """One request. Times are those of `time.perf_counter`."""

    due: float
    input_tokens: int = 0
    # For each response: when it came, and how many tokens it held.
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Traffic:
    client: AsyncClient
    # For prompts that do not say.
    max_tokens: int
    ignore_eos: bool
    on_done: Callable[[], None]

    async def run(
        self, level: Level, prompts: Sequence[Prompt], rng: random.Random
    ) -> tuple[list[Timing], float]:
        """Also gives the seconds from the first request to the last answer."""
        start = time.perf_counter()
        if level.concurrency:
            timings = await self._at_concurrency(prompts, level.concurrency)
        else:
            timings = await self._at_rate(prompts, level.load, rng)
        return timings, time.perf_counter() - start

    async def _at_concurrency(self, prompts: Sequence[Prompt], concurrency: int) -> list[Timing]:
        """Each of so many users sends a prompt as soon as its last one is answered."""
        queue = iter(prompts)

        async def user() -> list[Timing]:
            return [await self._send(prompt, time.perf_counter()) for prompt in queue]

        users = await asyncio.gather(*(user() for _ in range(min(concurrency, len(prompts)))))
        return [timing for timings in users for timing in timings]

    async def _at_rate(
        self, prompts: Sequence[Prompt], rate: float, rng: random.Random
    ) -> list[Timing]:
        """Poisson arrivals. Latency counts from when a request was due, even if it left late."""
        due, tasks = time.perf_counter(), []
        for prompt in prompts:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(self._send(prompt, due)))
            due += rng.expovariate(rate)
        return await asyncio.gather(*tasks)

    async def _send(self, prompt: Prompt, due: float) -> Timing:
        timing = Timing(due)
        stream = self.client.stream(
            prompt.text,
            messages=prompt.messages,
            max_tokens=prompt.max_tokens or self.max_tokens,
            ignore_eos=self.ignore_eos,
            exclude_input_in_output=True,
        )
        try:
            async with stream:
                async for piece in stream:
                    timing.arrivals.append((time.perf_counter(), len(piece.token_ids)))
                    timing.input_tokens = piece.num_input_tokens
        except ClientError as error:
            timing.error = str(error)
        self.on_done()
        return timing
