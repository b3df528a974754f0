"""The host's time for one step of 256 streams on the GPU path: plan, inputs and results.

Then the same for steps that hold a prompt beside 32 streams, which replay a graph too.
"""

import random
import time
from statistics import mean, quantiles
from typing import Any, cast

from benchmarks.idle import FIRST_ID, VOCAB_SIZE, idle_engine
from headrace import SamplingParams
from headrace.options import EngineOptions

STREAMS, _STEPS = 256, 3000
_CASES = {
    "greedy": SamplingParams(),
    "sampled": SamplingParams(temperature=0.8, top_p=0.9),
}


def step_seconds(params: SamplingParams, steps: int) -> list[float]:
    input_processor, engine = idle_engine(EngineOptions(max_num_seqs=STREAMS), step_seconds=0)
    rng = random.Random(0)
    # Prompts differ in length, so that some streams need a new block in every step.
    for _ in range(STREAMS):
        prompt = rng.choices(range(FIRST_ID, VOCAB_SIZE), k=rng.randint(256, 768))
        engine.add(input_processor.prepare(prompt, params))
    while len(engine.step()) < STREAMS:
        pass
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        events, stats = engine.step(), engine.stats()
        seconds.append(time.perf_counter() - start)
        assert len(events) == stats.requests_running == STREAMS
    return seconds


def mixed_step_seconds() -> list[float]:
    input_processor, engine = idle_engine(EngineOptions(), step_seconds=0)
    rng, seconds = random.Random(0), []

    def add(tokens: int, max_tokens: int) -> None:
        prompt = rng.choices(range(FIRST_ID, VOCAB_SIZE), k=tokens)
        engine.add(input_processor.prepare(prompt, SamplingParams(max_tokens=max_tokens)))

    for _ in range(32):
        add(8, 400)
    for _ in range(300):
        add(rng.randint(32, 480), 1)
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    assert cast(Any, engine.runner).forward.replays >= len(seconds) - 1  # the first is larger
    return seconds[10:]


def _show(name: str, seconds: list[float]) -> None:
    taken = [1e3 * each for each in seconds]
    cuts = quantiles(taken, n=100)
    print(f"{name}: mean {mean(taken):.2f} ms, median {cuts[49]:.2f}, P99 {cuts[98]:.2f}")


def main() -> None:
    for name, params in _CASES.items():
        _show(name, step_seconds(params, _STEPS))
    _show("a prompt beside decodes", mixed_step_seconds())


if __name__ == "__main__":
    main()
