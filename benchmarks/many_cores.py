"""How well many cores could share a step of Llama-3.1-8B's shape. It needs only one.

The step is cut for so many threads, and then one thread runs and times every task. From that comes
the time on cores that never wait for memory or for each other, so it shows only what is serial or
has too few tasks.
"""

import argparse
import heapq
import time
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.gpu_parts.models import decoder_of, random_prompts
from headrace.engine.core import Engine
from headrace.engine.defaults import GenerationDefaults
from headrace.engine.input_processor import InputProcessor
from headrace.engine.startup.engine import build_engine_on
from headrace.models.loader import ModelLoader, TunedModel
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.interface import Packed
from headrace.options import EngineOptions
from headrace.sampling_params import SamplingParams
from headrace.weights.spec import Matrix, Norm, Weight

_VOCABULARY, _STEPS = 128256, 5
_SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 8192,
}


class Case(NamedTuple):
    name: str
    sequences: int
    history: int
    tokens: int
    top_p: float = 1.0


_CASES = (
    Case("One stream, 400 tokens in", 1, 400, 1),
    Case("The same, sampled with top-p", 1, 400, 1, top_p=0.9),
    Case("One stream, 4,000 tokens in", 1, 4000, 1),
    Case("16 streams, 400 tokens in", 16, 400, 1),
    Case("48 new tokens after 4,000", 1, 4000, 48),
    Case("A prompt of 128 tokens", 1, 0, 128),
)


def random_model(backend: CpuBackend) -> TunedModel:
    """All layers have the same weights, which are still far more than a cache holds."""

    def packed(weight: Weight) -> Packed:
        if isinstance(weight, Norm):
            return backend.pack_norm(torch.ones(weight.width), None, weight.eps, False)
        assert isinstance(weight, Matrix)
        some = (torch.randn(256, weight.inputs) * weight.inputs**-0.5).bfloat16()
        return backend.pack_matrix(some.repeat(weight.outputs // 256, 1))

    decoder = decoder_of(_SHAPE)
    outer, layer = (
        {name: packed(weight) for name, weight in part.items()}
        for part in decoder.weight_map.parts[:2]
    )
    return TunedModel(decoder, [outer, *[layer] * len(decoder.layers)], decoder.shape.lengths.most)


def start(case: Case, processor: InputProcessor, engine: Engine, outputs: int) -> None:
    """The histories are put into the prefix cache with no arithmetic, which would take minutes."""
    prompts = random_prompts([case.history + case.tokens] * case.sequences, _VOCABULARY)
    for prompt in prompts * bool(case.history):
        engine.add(processor.prepare(prompt[: case.history], SamplingParams(max_tokens=1)))
    with mock.patch.object(
        engine.runner, "forward", lambda batch: torch.zeros(len(batch.outputs), _VOCABULARY)
    ):
        while engine.requests:
            engine.step()
    params = SamplingParams(max_tokens=outputs, temperature=float(case.top_p < 1), top_p=case.top_p)
    for prompt in prompts:
        engine.add(processor.prepare(prompt, params))


def on_threads(tasks: list[float], threads: int) -> float:
    """Each task goes to the thread that is free first."""
    ends = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def measure(engine: Engine, backend: CpuBackend) -> list[float]:
    step_seconds = 0.0

    def step() -> None:
        nonlocal step_seconds
        start = time.perf_counter()
        engine.step()
        step_seconds = time.perf_counter() - start

    ops, threads = backend.time_tasks(step), backend.threads
    outside = step_seconds - sum(map(sum, ops))
    serial = outside + sum(sum(tasks) for tasks in ops if len(tasks) == 1)
    few = sum(on_threads(tasks, threads) for tasks in ops if 1 < len(tasks) < threads)
    shared = outside + sum(on_threads(tasks, threads) for tasks in ops)
    return [
        sum(map(len, ops)),
        step_seconds * 1000,
        serial * 1000,
        few * 1000,
        step_seconds / shared,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=32)
    backend = CpuBackend(parser.parse_args().threads, dtype="auto")
    model = random_model(backend)
    loader = ModelLoader(model.decoder.shape, "the tuned decoder", lambda *_: model)
    options = EngineOptions(kv_cache_tokens=8192)
    processor, engine = build_engine_on(backend, loader, options, GenerationDefaults(), None)
    print(
        "| Step | Tasks | On one core, ms | Serial, ms | In ops with too few tasks, ms | Speed-up |"
    )
    print("|---" * 6 + "|")
    for case in _CASES:
        if case.tokens == 1:
            start(case, processor, engine, outputs=1 + _STEPS)
            engine.step()  # which first touches the cache's memory
            runs = [measure(engine, backend) for _ in range(_STEPS)]
        else:
            runs = []
            for _ in range(3):
                start(case, processor, engine, outputs=1)
                runs.append(measure(engine, backend))
        if engine.requests:
            raise RuntimeError("the case took more steps than were measured")
        tasks, whole, serial, few, speed_up = map(median, zip(*runs, strict=True))
        print(
            f"| {case.name} | {tasks:,.0f} | {whole:,.0f} |"
            f" {serial:.1f} | {few:.1f} | {speed_up:.1f} |"
        )


if __name__ == "__main__":
    main()
