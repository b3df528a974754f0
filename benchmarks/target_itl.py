"""Effective throughput through Triton: `--target-itl-ms` beside prefilling whole prompts.

As DeepSpeed-FastGen defines it: requests a second whose first token came within prompt tokens / R
seconds, and whose moving average of the time between tokens stayed within the target.
"""

import argparse
import asyncio
import itertools
import time
from contextlib import ExitStack
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks.sides import ThroughTriton
from benchmarks.workloads import WORKLOADS, Job, Workload
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from headrace_client import AsyncClient
from scripts.server import HEADRACE, launched

_SPAN = 16


class Timing(NamedTuple):
    prompt_tokens: int
    first_token: float
    gaps: list[float]

    def is_good(self, prompt_rate: float, target: float) -> bool:
        weight = 2 / (_SPAN + 1)
        averages = itertools.accumulate(self.gaps, lambda mean, gap: mean + weight * (gap - mean))
        return self.first_token <= self.prompt_tokens / prompt_rate and max(averages) <= target


async def load(url: str, jobs: list[Job], concurrency: int) -> tuple[float, list[Timing]]:
    queue, timings = iter(jobs), []

    # Clients that began together would stay in lockstep, and no prompt would meet a stream.
    turns = [asyncio.Event() for _ in range(concurrency + 1)]
    turns[0].set()

    async def user(client: AsyncClient, number: int) -> None:
        await turns[number].wait()
        for job in queue:
            start, times = time.perf_counter(), list[float]()
            async for piece in client.stream(
                job.text, max_tokens=job.output_tokens, ignore_eos=True
            ):
                times += [time.perf_counter()] * len(piece.token_ids)
                if len(times) * concurrency >= job.output_tokens:
                    turns[number + 1].set()
            gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
            timings.append(Timing(len(job.token_ids), times[0] - start, gaps))

    async with AsyncClient(url) as client:
        start = time.perf_counter()
        await asyncio.gather(*(user(client, number) for number in range(concurrency)))
        return time.perf_counter() - start, timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrencies", nargs="+", type=int, default=[1, 2, 3, 6])
    arguments = parser.parse_args()
    tokenizer = Tokenizer(Source.named(arguments.model))

    with ExitStack() as stack:

        def start(flag: str) -> str:
            common = [
                "--kv-cache-tokens=16384",
                "--stream-delay-ms=0",
                "--no-enable-prefix-caching",
            ]
            server = stack.enter_context(
                launched([HEADRACE, "serve", arguments.model, *common, flag])
            )
            return f"127.0.0.1:{server.ports.grpc}"

        urls = {"whole prompts": start("--max-num-batched-tokens=16384")}
        solo, speed = ThroughTriton(urls["whole prompts"]), {}
        for each in (each for each in WORKLOADS if each.name in ("solo", "prefill")):
            jobs = each.jobs(tokenizer, 0)
            speed[each.name] = each.counted_tokens(jobs) / median(
                solo.run(jobs, 1) for _ in range(3)
            )
        prompt_rate, target = speed["prefill"] / 4, round(10 / speed["solo"], 3)
        urls["with a target"] = start(f"--target-itl-ms={round(target * 1000)}")
        print(f"R = {prompt_rate:.0f} prompt tokens a second; target = {target * 1000:.0f} ms\n")
        print(
            "| Clients | Engine | Requests a second | Effective | P95 gap, ms | Longest gap, ms |"
        )
        print("|---" * 6 + "|")
        best, tails = dict.fromkeys(urls, 0.0), {}
        for number, concurrency in enumerate(arguments.concurrencies):
            workload = Workload("pacing", 6 + 2 * concurrency, concurrency, (717, 1331), (60, 60))
            jobs = workload.jobs(tokenizer, number)
            for name, url in list(urls.items())[:: -1 if number % 2 else 1]:
                seconds, timings = asyncio.run(load(url, jobs, concurrency))
                good = sum(timing.is_good(prompt_rate, target) for timing in timings)
                gaps = [gap * 1000 for timing in timings for gap in timing.gaps]
                best[name] = max(best[name], good / seconds)
                tails[concurrency, name] = quantiles(gaps, n=20)[-1]
                print(
                    f"| {concurrency} | {name} | {len(jobs) / seconds:.2f} | {good / seconds:.2f}"
                    f" | {tails[concurrency, name]:.0f} | {max(gaps):.0f} |",
                    flush=True,
                )
    print(f"\nBest effective throughput: {best['with a target'] / best['whole prompts']:.2f} times")
    for clients in arguments.concurrencies:
        ratio = tails[clients, "whole prompts"] / tails[clients, "with a target"]
        print(f"P95 gap with {clients} clients: {ratio:.2f} times lower")


if __name__ == "__main__":
    main()
