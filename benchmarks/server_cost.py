"""What serving costs beside the engine in process, over gRPC and over the OpenAI API."""

import argparse
import time
from collections import Counter
from statistics import quantiles

from benchmarks.sides import InProcess, OverOpenAi, Side, ThroughTriton
from benchmarks.turns import take_turns
from benchmarks.workloads import WARM_UP, WORKLOADS, Job
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from scripts.server import HEADRACE, Launched, launched

_PROCESSES = ("client", "gateway", "Triton", "tokenizer", "detokenizer")


class Metered:
    """Adds up the CPU time that a side's requests take outside the engine's process."""

    def __init__(self, side: Side, server: Launched) -> None:
        self.name, self._side, self.seconds = side.name, side, Counter[str]()
        self._processes = server.roles()

    def run(self, jobs: list[Job], concurrency: int) -> float:
        before, seconds = self._spent(), self._side.run(jobs, concurrency)
        if len(jobs) != WARM_UP.requests:
            self.seconds.update({name: now - before[name] for name, now in self._spent().items()})
        return seconds

    def _spent(self) -> dict[str, float]:
        others = {name: sum(each.cpu_times()[:2]) for name, each in self._processes.items()}
        return others | {"client": time.process_time()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    tokenizer, workloads = Tokenizer(Source.named(arguments.model)), WORKLOADS[:2]
    pool = max(each.kv_cache_tokens for each in workloads)
    # The sides send the same prompts, which the second must not find in the cache.
    flags = [f"--kv-cache-tokens={pool}", "--no-enable-prefix-caching"]
    bare = InProcess(arguments.model, kv_cache_tokens=pool, enable_prefix_caching=False)
    print(
        f"| Workload | Route | Cost (quartiles) | {' | '.join(_PROCESSES)} |\n" + "|---" * 8 + "|"
    )
    with launched([HEADRACE, "serve", arguments.model, *flags]) as server:
        for workload in workloads:
            routes = {
                "gRPC": Metered(ThroughTriton(f"127.0.0.1:{server.ports.grpc}"), server),
                "OpenAI": Metered(OverOpenAi("OpenAI", f"127.0.0.1:{server.ports.http}"), server),
            }
            speeds = take_turns([bare, *routes.values()], [workload], tokenizer, arguments.rounds)
            for route, side in routes.items():
                pairs = zip(
                    *(speeds[workload.name, each.name] for each in (side, bare)), strict=True
                )
                low, middle, high = quantiles(costs := [1 - ours / alone for ours, alone in pairs])
                requests = len(costs) * workload.requests
                times = " | ".join(
                    f"{side.seconds[name] / requests * 1000:.1f}" for name in _PROCESSES
                )
                print(
                    f"| {workload.name} | {route} |"
                    f" {middle:.1%} ({low:.1%}, {high:.1%}) | {times} |"
                )
    print("\nThe last columns are milliseconds of CPU time a request.")


if __name__ == "__main__":
    main()
