"""Whether admitted streams keep their speed while more requests than can be served are refused."""

import argparse
import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import product
from statistics import median, quantiles

from headrace_client import AsyncClient, ClientError, Completion
from scripts.server import HEADRACE, Ports, launched

# The capacity is in requests of _TOKENS. A speed is taken over _WINDOW tokens.
_SEQUENCES, _TOKENS, _WINDOW = 16, 96, 24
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


async def speed_under(
    stream: AsyncIterator[Completion], refuse: _Refuse, rate: float
) -> tuple[float, list[float]]:
    """A stream's tokens a second from one response to a later one, and each refusal's time."""
    refusals, start = [], time.perf_counter()

    async def flood() -> None:
        while rate:
            refusals.append(asyncio.ensure_future(refusal(refuse)))
            await asyncio.sleep(start + len(refusals) / rate - time.perf_counter())

    flooding = asyncio.ensure_future(flood())
    speed = await read(stream, _WINDOW) / (time.perf_counter() - start)
    flooding.cancel()
    seconds = await asyncio.gather(*refusals)
    await anext(stream)
    return speed, seconds


async def read(stream: AsyncIterator[Completion], enough: float) -> int:
    count = 0
    async for piece in stream:
        count += len(piece.token_ids)
        if count >= enough:
            break
    return count


@asynccontextmanager
async def full(client: AsyncClient) -> AsyncIterator[AsyncIterator[Completion]]:
    """Fills the batch and the queue. It gives one of the streams, which all move in step."""
    async with AsyncExitStack() as stack:
        streams = [
            client.stream(f"Story {n}:", max_tokens=2000, ignore_eos=True)
            for n in range(_SEQUENCES)
        ]
        started = []
        for each in streams:  # one at a time, since the queue holds one
            started.append(aiter(await stack.enter_async_context(each)))
            await anext(started[-1])
        *others, last = started
        waiter = asyncio.ensure_future(client.generate("Hello", max_tokens=1))
        readers = [asyncio.ensure_future(read(each, math.inf)) for each in others]
        await read(last, _WINDOW)
        yield last
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
    await waiter


async def compare(ports: Ports, rounds: int) -> None:
    """Each flood is brief, and is set against the calm just before and after it."""
    async with AsyncClient(f"127.0.0.1:{ports.grpc}") as client:
        ways: dict[str, _Refuse] = {
            "HTTP": OverHttp(ports.http),
            "gRPC": partial(over_grpc, client),
        }
        cases = list(product(ways, _OVERLOADS))
        ratios, rates, waits = ({case: list[float]() for case in cases} for _ in range(3))
        for number in range(rounds):
            async with full(client) as stream:
                before, _ = await speed_under(stream, ways["HTTP"], 0)
                for case in cases[:: -1 if number % 2 else 1]:
                    rates[case].append(rate := (case[1] - 1) * before * _SEQUENCES / _TOKENS)
                    speed, seconds = await speed_under(stream, ways[case[0]], rate)
                    after, _ = await speed_under(stream, ways["HTTP"], 0)
                    ratios[case].append(2 * speed / (before + after))
                    waits[case] += seconds
                    before = after
    print("| Over | Load | Refused a second | Speed kept | Its quartiles | A refusal, ms |")
    print("|---" * 6 + "|")
    for case in cases:
        low, middle, high = quantiles(ratios[case])
        print(
            f"| {case[0]} | {case[1]} | {median(rates[case]):.0f} | {middle:.2f} |"
            f" {low:.2f}, {high:.2f} | {median(waits[case]) * 1000:.1f} |"
        )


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
