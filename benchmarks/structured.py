"""What structured output costs through Triton: to its own batch, and to other streams."""

import argparse
import asyncio
import itertools
import json
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from headrace_client import AsyncClient
from scripts.server import HEADRACE, launched

_BATCH, _TOKENS = 16, 96
_numbers = itertools.count()
Fields = dict[str, Any]


def guided(schema: dict[str, Any]) -> Fields:
    return {
        "guided_decoding_guide_type": "json_schema",
        "guided_decoding_guide": json.dumps(schema),
    }


def record(properties: dict[str, Any]) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def people(title: str) -> Fields:
    """Too many to finish, so that every answer has the same number of tokens."""
    person = {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "born": {"type": "string", "format": "date"},
        "role": {"enum": ["miller", "smith", "weaver"]},
        "skills": {"type": "array", "items": {"type": "string", "maxLength": 20}},
    }
    return guided({"title": title, "type": "array", "items": record(person), "minItems": 10})


def large() -> Fields:
    patterns = (f"^[a-z]{{{n % 20 + 1}}}{n}$" for n in range(3000))
    fields = {f"field{n}": {"type": "string", "pattern": each} for n, each in enumerate(patterns)}
    return guided({"title": str(next(_numbers))} | record(fields))


SIDES: dict[str, Callable[[], Fields]] = {
    "No grammar": dict,
    "One schema": lambda: people("shared"),
    "A new schema each": lambda: people(str(next(_numbers))),
}


async def batch_speed(client: AsyncClient, fields: Callable[[], Fields], seed: int) -> float:
    async def one(number: int) -> int:
        stream = client.stream(
            f"The {number + 10} people of the village, as JSON:\n",
            max_tokens=_TOKENS,
            ignore_eos=True,
            temperature=0.8,
            seed=seed * _BATCH + number,
            **fields(),
        )
        return sum([len(piece.token_ids) async for piece in stream])

    start = time.perf_counter()
    counts = await asyncio.gather(*map(one, range(_BATCH)))
    if set(counts) != {_TOKENS}:
        raise RuntimeError(f"got {counts} tokens instead of {_TOKENS} each")
    return sum(counts) / (time.perf_counter() - start)


async def beside(client: AsyncClient, fields: Fields, seconds: float) -> list[float]:
    """A request's wait, and meanwhile a stream's median and longest gap, and a newcomer's wait."""

    async def wait(delay: float, **more: Any) -> float:
        await asyncio.sleep(delay)
        start = time.perf_counter()
        await client.generate("Hello", max_tokens=1, **more)
        return time.perf_counter() - start

    times: list[float] = []
    async with client.stream("Once upon a time", max_tokens=4000, ignore_eos=True) as stream:
        async for _ in stream:
            if not times:
                others = asyncio.gather(wait(0, **fields), wait(0.1), asyncio.sleep(seconds))
            times.append(time.perf_counter())
            if others.done():
                break
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    own, newcomer, _ = await others
    return [own, median(gaps), max(gaps), newcomer]


async def batches(url: str, rounds: int) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in SIDES}
    async with AsyncClient(url) as client:
        await batch_speed(client, dict, 0)
        for number in range(rounds):
            for name in list(SIDES)[:: -1 if number % 2 else 1]:
                speeds[name].append(await batch_speed(client, SIDES[name], number))
    print(f"| {_BATCH} streams | Tokens a second | Ratio |\n" + "|---" * 3 + "|")
    for name, runs in speeds.items():
        ratios = (ours / plain for ours, plain in zip(runs, speeds["No grammar"], strict=True))
        print(f"| {name} | {median(runs):.0f} | {median(ratios):.2f} |")


async def stalls(url: str, rounds: int) -> None:
    plain, compiling = [], []
    async with AsyncClient(url) as client:
        for _ in range(rounds):
            compiling.append(await beside(client, large(), 0))
            plain.append(await beside(client, {}, compiling[-1][0]))
    print(
        "\n| A request arrives with | Its wait, ms | A stream's median gap | Its longest gap"
        " | The next request's wait |\n" + "|---" * 5 + "|"
    )
    for name, rows in (("No grammar", plain), ("A schema of 3,000 patterns", compiling)):
        cells = (f"{median(column) * 1000:.0f}" for column in zip(*rows, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    # With the usual pause between responses, a short stall would not show.
    for measure, flags in ((batches, []), (stalls, ["--stream-delay-ms=0"])):
        with launched([HEADRACE, "serve", arguments.model, *flags]) as server:
            asyncio.run(measure(f"127.0.0.1:{server.ports.grpc}", arguments.rounds))


if __name__ == "__main__":
    main()
