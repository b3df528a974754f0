"""The sides of a comparison. Each runs a list of jobs to their end."""

import asyncio
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import AutoModelForCausalLM

from benchmarks.workloads import Job
from headrace_client import AsyncClient


class Side(Protocol):
    name: str

    def run(self, jobs: list[Job], concurrency: int) -> None: ...


class ThroughTriton:
    """Text in and streamed text out of the ensemble, over gRPC."""

    name = "Headrace through Triton"

    def __init__(self, url: str) -> None:
        self._url = url

    def run(self, jobs: list[Job], concurrency: int) -> None:
        asyncio.run(self._run(jobs, concurrency))

    async def _run(self, jobs: list[Job], concurrency: int) -> None:
        queue = iter(jobs)

        async def user(client: AsyncClient) -> None:
            for job in queue:
                stream = client.stream(job.text, max_tokens=job.output_tokens, ignore_eos=True)
                tokens = sum([len(chunk.token_ids) async for chunk in stream])
                if tokens != job.output_tokens:
                    raise RuntimeError(f"got {tokens} tokens instead of {job.output_tokens}")

        async with AsyncClient(self._url) as client:
            await asyncio.gather(*(user(client) for _ in range(concurrency)))


class TransformersGenerate:
    """In process, with no tokenizing. A static batch runs until its longest answer is done."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.name = f"transformers {dtype}"
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    def run(self, jobs: list[Job], concurrency: int) -> None:
        # Batching answers of like length together wastes the least, so it gets that advantage.
        jobs = sorted(jobs, key=lambda job: job.output_tokens)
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
