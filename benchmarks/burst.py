"""How long a health check takes while a burst of requests arrives, and how the burst ends."""

import argparse
import asyncio
import http.client
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import aiohttp

from headrace_client import AsyncClient, ClientError
from scripts.server import HEADRACE, Ports, launched

_PATHS = {"Triton's HTTP": "/v2/models/ensemble/generate", "OpenAI": "/v1/completions"}


async def send(ports: Ports, way: str, count: int) -> Counter[str]:
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{ports.http}", connector=connector) as session,
        AsyncClient(f"127.0.0.1:{ports.grpc}") as client,
    ):

        async def one() -> str:
            if way in _PATHS:
                body = {"prompt" if way == "OpenAI" else "text_input": "Once", "max_tokens": 2}
                async with session.post(_PATHS[way], json=body) as answer:
                    return str(answer.status)
            try:
                await client.generate("Once", max_tokens=2)
            except ClientError as error:
                return error.status
            return "OK"

        await client.connect()
        return Counter(await asyncio.gather(*(one() for _ in range(count))))


def burst(ports: Ports, way: str, count: int) -> Counter[str]:
    return asyncio.run(send(ports, way, count))


def health_seconds(port: int) -> float:
    start = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("GET", "/v2/health/ready")
        if (status := link.getresponse().status) != 200:
            raise RuntimeError(f"health was {status}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    arguments, flags = parser.parse_known_args()
    print("| Over | Endings | Slowest health check, s |\n" + "|---" * 3 + "|")
    with ProcessPoolExecutor(1) as sender:
        sender.submit(int).result()  # so that it starts before any thread does
        with launched([HEADRACE, "serve", arguments.model, *flags]) as server:
            for way in (*_PATHS, "gRPC"):
                endings, slowest = sender.submit(burst, server.ports, way, arguments.requests), 0.0
                while not endings.done():
                    slowest = max(slowest, health_seconds(server.ports.http))
                    time.sleep(0.02)
                print(f"| {way} | {dict(endings.result())} | {slowest:.2f} |")


if __name__ == "__main__":
    main()
