"""The sides of a comparison. Each runs a list of jobs to their end."""

import asyncio
import json
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Protocol

import aiohttp
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.quantization_config import Mxfp4Config

from benchmarks.workloads import Job
from headrace import RaggedEngine, SamplingParams
from headrace.engine.request import Abort
from headrace.engine.startup.engine import build_engine
from headrace.options import EngineOptions
from headrace.weights.formats import read_method
from headrace.weights.formats.mxfp4 import Mxfp4
from headrace_client import AsyncClient


class Side(Protocol):
    name: str

    def run(self, jobs: list[Job], concurrency: int) -> float:
        """Returns the seconds that it took."""


class ThroughTriton:
    """Text in and streamed text out of the ensemble, over gRPC."""

    name = "Headrace through Triton"

    def __init__(self, url: str, adapters: Sequence[str] = ("",)) -> None:
        """Its users share the `adapters` out among them."""
        self._url, self._adapters = url, adapters

    def run(self, jobs: list[Job], concurrency: int) -> float:
        return asyncio.run(self._run(jobs, concurrency))

    async def _run(self, jobs: list[Job], concurrency: int) -> float:
        queue, start = iter(jobs), 0.0

        async def user(client: AsyncClient, adapter: str) -> None:
            nonlocal start
            for job in queue:
                tokens = 0
                async for chunk in client.stream(
                    job.text,
                    max_tokens=job.output_tokens,
                    ignore_eos=True,
                    lora_name=adapter or None,
                ):
                    if job.untimed_prompt and not tokens:
                        start = time.perf_counter()
                    tokens += len(chunk.token_ids)
                if tokens != job.output_tokens:
                    raise RuntimeError(f"got {tokens} tokens instead of {job.output_tokens}")

        async with AsyncClient(self._url) as client:
            await client.connect()
            start = time.perf_counter()
            adapters = islice(cycle(self._adapters), concurrency)
            await asyncio.gather(*(user(client, adapter) for adapter in adapters))
            return time.perf_counter() - start


class OverHttp:
    """The same, from /generate_stream."""

    path = "/v2/models/ensemble/generate_stream"

    def __init__(self, name: str, address: str, headers: dict[str, str] | None = None) -> None:
        self.name, self._headers, self._url = name, headers, f"http://{address}{self.path}"

    def run(self, jobs: list[Job], concurrency: int) -> float:
        return asyncio.run(self._run(jobs, concurrency))

    def prompt(self, job: Job) -> dict[str, Any]:
        return {"text_input": job.text}

    def tokens_in(self, event: Any) -> int:
        return int(event["num_output_tokens"])

    async def _run(self, jobs: list[Job], concurrency: int) -> float:
        queue = iter(jobs)

        async def user(session: aiohttp.ClientSession) -> None:
            for job in queue:
                body = {"max_tokens": job.output_tokens, "stream": True, "ignore_eos": True}
                async with session.post(self._url, json=body | self.prompt(job)) as answer:
                    lines = [line async for line in answer.content if line.startswith(b"data: {")]
                events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
                if sum(map(self.tokens_in, events)) != job.output_tokens:
                    raise RuntimeError(f"got other than {job.output_tokens} tokens")

        async with aiohttp.ClientSession(headers=self._headers) as session:
            start = time.perf_counter()
            await asyncio.gather(*(user(session) for _ in range(concurrency)))
            return time.perf_counter() - start


class OverOpenAi(OverHttp):
    path = "/v1/completions"

    def prompt(self, job: Job) -> dict[str, Any]:
        return {"prompt": job.text, "temperature": 0, "stream_options": {"include_usage": True}}

    def tokens_in(self, event: Any) -> int:
        return int(event["usage"]["completion_tokens"]) if event.get("usage") else 0


class InProcess:
    """Token ids in and out, as the peers have it. A job starts when another ends."""

    name = "Headrace in process"

    def __init__(self, model: str | Path, adapters: Sequence[str] = ("",), **options: Any) -> None:
        self._adapters = cycle(adapters)
        self._input_processor, self.engine = build_engine(
            EngineOptions.resolve({"model": model, **options})
        )

    def run(self, jobs: list[Job], concurrency: int) -> float:
        waiting, restarts, start = jobs[::-1], jobs[0].untimed_prompt, time.perf_counter()
        while waiting or self.engine.requests:
            while waiting and len(self.engine.requests) < concurrency:
                job = waiting.pop()
                params = SamplingParams(
                    max_tokens=job.output_tokens, ignore_eos=True, lora_name=next(self._adapters)
                )
                self.engine.add(self._input_processor.prepare(job.token_ids, params))
            events = self.engine.step()
            if any(isinstance(event, Abort) for event in events):
                raise RuntimeError("a request failed")
            if restarts and events:
                restarts, start = False, time.perf_counter()
        return time.perf_counter() - start


def every_logit(model: Path, token_ids: list[int], every: int = 1, **options: Any) -> Tensor:
    engine = RaggedEngine(model, kv_cache_tokens=len(token_ids) + 1, **options)
    ends = range(every, len(token_ids) + 1, every)
    return torch.cat([engine.put([0], [token_ids[end - every : end]]) for end in ends])


class TransformersGenerate:
    """In process, with no tokenizing. A static batch runs until its longest answer is done."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.name = f"transformers {dtype}"
        settings = {"dtype": getattr(torch, dtype)}
        if isinstance(read_method(folder), Mxfp4):  # or it would fetch kernels from the hub
            settings["quantization_config"] = Mxfp4Config(dequantize=True)
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, **settings).to(
            settings["dtype"]
        )

    def run(self, jobs: list[Job], concurrency: int) -> float:
        # Batching answers of like length together wastes the least, so it gets that advantage.
        jobs, start = sorted(jobs, key=lambda job: job.output_tokens), time.perf_counter()
        for first in range(0, len(jobs), concurrency):
            batch = jobs[first : first + concurrency]
            width = max(len(job.token_ids) for job in batch)
            pads = [[0] * (width - len(job.token_ids)) for job in batch]
            ids = [pad + job.token_ids for pad, job in zip(pads, batch, strict=True)]
            mask = [pad + [1] * (width - len(pad)) for pad in pads]
            with torch.inference_mode():
                output = self._model.generate(
                    torch.tensor(ids),
                    attention_mask=torch.tensor(mask),
                    max_new_tokens=batch[-1].output_tokens,
                    do_sample=False,
                    eos_token_id=[],
                    pad_token_id=0,
                )
            if output.shape[1] != width + batch[-1].output_tokens:
                raise RuntimeError("transformers stopped early")
        return time.perf_counter() - start
