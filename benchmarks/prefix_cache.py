"""What the prefix cache gains on a hit, through Triton, and what it costs when nothing hits."""

import time
from statistics import median

from benchmarks.sides import InProcess
from benchmarks.workloads import Workload
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from headrace_client import Client
from scripts.server import HEADRACE, launched

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SYSTEM = Workload("system", 1, 1, prompt_tokens=(1000, 1000), output_tokens=(1, 1))
_QUESTIONS = Workload("questions", 2, 1, prompt_tokens=(20, 20), output_tokens=(1, 1))
# Many brief turns cancel the machine's noise better than a few long ones.
_NO_HITS = Workload("no hits", 2, 2, prompt_tokens=(64, 64), output_tokens=(4, 4))


def main() -> None:
    tokenizer, misses, hits = Tokenizer(Source.named(MODEL)), list[float](), list[float]()
    with (
        launched([HEADRACE, "serve", MODEL, "--kv-cache-tokens=2048"]) as server,
        Client(f"127.0.0.1:{server.ports.grpc}") as client,
    ):
        for number in range(7):
            [system] = _SYSTEM.jobs(tokenizer, number)
            for question, runs in zip(
                _QUESTIONS.jobs(tokenizer, number), (misses, hits), strict=True
            ):
                start = time.perf_counter()
                client.generate(system.text + question.text, max_tokens=1)
                runs.append(time.perf_counter() - start)
    miss, hit = median(misses), median(hits)
    print(f"First token: miss {miss * 1e3:.0f} ms, hit {hit * 1e3:.0f} ms: {miss / hit:.0f}x")

    sides = [
        InProcess(MODEL, kv_cache_tokens=512, enable_prefix_caching=on) for on in (True, False)
    ]
    ratios = []
    for number in range(120):
        jobs = _NO_HITS.jobs(tokenizer, number)
        took = {side: side.run(jobs, 2) for side in sides[:: -1 if number % 2 else 1]}
        ratios.append(took[sides[0]] / took[sides[1]])
    if sides[0].engine.stats().prefix_cache_hit_tokens:
        raise RuntimeError("a prompt hit the cache")
    print(f"With no hits, the cache adds {median(ratios) - 1:.1%} to the time")


if __name__ == "__main__":
    main()
