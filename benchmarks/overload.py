"""Whether admitted streams keep their pace while more requests than can be served are refused."""

import argparse
import asyncio
import math
import time
from collections.abc import AsyncIterator
from statistics import median
from typing import Any

from benchmarks.server import HEADRACE, launched
from headrace_client import AsyncClient, ClientError, Completion

_SEATS, _TOKENS = 16, 96
_OVERLOADS = (1, 2, 10)


async def refusal(client: AsyncClient) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    try:
        await client.generate("Tell me about the mill. " * 20, max_tokens=_TOKENS)
    except ClientError as error:
        if error.status != "UNAVAILABLE":
            raise
        return time.perf_counter() - start
    raise RuntimeError("a request was served, so the queue was not full")


async def batch(client: AsyncClient, extra_rate: float) -> tuple[float, list[float]]:
    """The tokens a second of a full batch, and the time of each refusal meanwhile."""
    refusals = []

    async def flood() -> None:
        start = time.perf_counter()
        while extra_rate:
            refusals.append(asyncio.ensure_future(refusal(client)))
            await asyncio.sleep(start + len(refusals) / extra_rate - time.perf_counter())

    # They go on a little past what is timed, so that the queue is full for the last refusal too.
    fields: dict[str, Any] = {"max_tokens": _TOKENS + _TOKENS // 2, "ignore_eos": True}
    streams = [aiter(client.stream(f"Story {number}:", **fields)) for number in range(_SEATS)]
    await asyncio.gather(*map(anext, streams))
    waiter = asyncio.ensure_future(client.generate("Hello", max_tokens=1))
    await asyncio.gather(*map(anext, streams))
    flooding, start = asyncio.ensure_future(flood()), time.perf_counter()
    counts = await asyncio.gather(*(read(stream, _TOKENS) for stream in streams))
    speed = sum(counts) / (time.perf_counter() - start)
    flooding.cancel()
    await asyncio.gather(waiter, *(read(stream, math.inf) for stream in streams))
    return speed, await asyncio.gather(*refusals)


async def read(stream: AsyncIterator[Completion], enough: float) -> int:
    count = 0
    async for piece in stream:
        count += len(piece.token_ids)
        if count >= enough:
            break
    return count


async def compare(url: str, rounds: int) -> None:
    speeds: dict[int, list[float]] = {times: [] for times in _OVERLOADS}
    refusals: dict[int, list[float]] = {times: [] for times in _OVERLOADS}
    async with AsyncClient(url) as client:
        capacity = (await batch(client, 0))[0] / _TOKENS
        for number in range(rounds):
            for times in _OVERLOADS[:: -1 if number % 2 else 1]:
                speed, seconds = await batch(client, (times - 1) * capacity)
                speeds[times].append(speed)
                refusals[times] += seconds
    print(
        "| Load | Refused a second | Tokens a second | Ratio | A refusal, ms |\n" + "|---" * 5 + "|"
    )
    for times, runs in speeds.items():
        ratio = median(ours / plain for ours, plain in zip(runs, speeds[1], strict=True))
        wait = f"{median(refusals[times]) * 1000:.1f}" if refusals[times] else ""
        refused = (times - 1) * capacity
        print(f"| {times} | {refused:.0f} | {median(runs):.0f} | {ratio:.2f} | {wait} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--num-threads", type=int, help="one fewer than the cores leaves one spare")
    arguments = parser.parse_args()
    flags = [f"--max-num-seqs={_SEATS}", "--max-queued-requests=1"]
    flags += [f"--num-threads={arguments.num_threads}"] * bool(arguments.num_threads)
    with launched([HEADRACE, "serve", arguments.model, *flags]) as server:
        asyncio.run(compare(f"127.0.0.1:{server.ports.grpc}", arguments.rounds))


if __name__ == "__main__":
    main()
