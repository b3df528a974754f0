"""Whether admitted streams keep their speed while more requests than can be served are refused."""

import argparse
import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

from headrace_client import AsyncClient, ClientError, Completion
from scripts.server import HEADRACE, Ports, launched

_SEQUENCES, _TOKENS = 16, 96
_OVERLOADS = (2, 10)
_PROMPT = "Tell me about the mill. " * 20
_Refuse = Callable[[], Awaitable[bool]]


async def over_grpc(client: AsyncClient) -> bool:
    """Whether it was refused for overload."""
    try:
        await client.generate(_PROMPT, max_tokens=_TOKENS)
    except ClientError as error:
        return error.code == "overloaded"
    return False


class OverHttp:
    """Sends ready-made bytes. A full client would cost the cores as much as the refusal does."""

    def __init__(self, port: int) -> None:
        body = json.dumps({"text_input": _PROMPT, "max_tokens": _TOKENS})
        head = "POST /v2/models/ensemble/generate HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        self._request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        self._port, self._idle = port, list[tuple[asyncio.StreamReader, asyncio.StreamWriter]]()

    async def __call__(self) -> bool:
        reader, writer = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port)
        )
        writer.write(self._request)
        answer = await reader.readuntil(b'"}')  # the end of an error's body
        self._idle.append((reader, writer))
        return answer.startswith(b"HTTP/1.1 503")


async def refusal(refuse: _Refuse) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    if not await refuse():
        raise RuntimeError("a request was not refused, so the queue was not full")
    return time.perf_counter() - start


async def batch(
    client: AsyncClient, refuse: _Refuse, extra_rate: float
) -> tuple[float, list[float]]:
    """The tokens a second of a full batch, and the time of each refusal meanwhile."""
    refusals = []

    async def flood() -> None:
        start = time.perf_counter()
        while extra_rate:
            refusals.append(asyncio.ensure_future(refusal(refuse)))
            await asyncio.sleep(start + len(refusals) / extra_rate - time.perf_counter())

    # They go on a little past what is timed, so that the queue is full for the last refusal too.
    fields: dict[str, Any] = {"max_tokens": _TOKENS + _TOKENS // 2, "ignore_eos": True}
    streams = [aiter(client.stream(f"Story {number}:", **fields)) for number in range(_SEQUENCES)]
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


async def compare(ports: Ports, rounds: int) -> None:
    async with AsyncClient(f"127.0.0.1:{ports.grpc}") as client:
        ways: dict[str, _Refuse] = {
            "HTTP": OverHttp(ports.http),
            "gRPC": partial(over_grpc, client),
        }
        cases = [("HTTP", 1), *product(ways, _OVERLOADS)]
        speeds: dict[tuple[str, int], list[float]] = {case: [] for case in cases}
        refusals: dict[tuple[str, int], list[float]] = {case: [] for case in cases}
        capacity = (await batch(client, ways["HTTP"], 0))[0] / _TOKENS
        for number in range(rounds):
            for way, times in cases[:: -1 if number % 2 else 1]:
                speed, seconds = await batch(client, ways[way], (times - 1) * capacity)
                speeds[way, times].append(speed)
                refusals[way, times] += seconds
    print("| Over | Load | Refused a second | Tokens a second | Ratio | A refusal, ms |")
    print("|---" * 6 + "|")
    for (way, times), runs in speeds.items():
        ratio = median(ours / plain for ours, plain in zip(runs, speeds[cases[0]], strict=True))
        wait = f"{median(refusals[way, times]) * 1000:.1f}" if times > 1 else ""
        refused = (times - 1) * capacity
        print(f"| {way} | {times} | {refused:.0f} | {median(runs):.0f} | {ratio:.2f} | {wait} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--num-threads", type=int, help="one fewer than the cores leaves one spare")
    arguments = parser.parse_args()
    flags = [f"--max-num-seqs={_SEQUENCES}", "--max-queued-requests=1"]
    flags += [f"--num-threads={arguments.num_threads}"] * bool(arguments.num_threads)
    with launched([HEADRACE, "serve", arguments.model, *flags]) as server:
        asyncio.run(compare(server.ports, arguments.rounds))


if __name__ == "__main__":
    main()
