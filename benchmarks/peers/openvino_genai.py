"""OpenVINO GenAI's continuous batching, on a model from `optimum-cli`."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.peers.worker import Job, built

_FORMATS = {"16-bit": ["fp16"], "int8": ["int8"], "int4": ["int4", "--group-size=64", "--ratio=1"]}


class Peer:
    def __init__(self, folder: Path, cache: Path, weights: str, threads: int) -> None:
        export: list[str | Path] = [
            Path(sys.executable).with_name("optimum-cli"),
            "export",
            "openvino",
        ]
        flags = ["--task=text-generation-with-past", "--weight-format", *_FORMATS[weights]]
        self._folder = built(
            cache / f"openvino-{weights}",
            lambda to: subprocess.run([*export, "--model", folder, *flags, to], check=True),
        )
        self.weight_bytes = (self._folder / "openvino_model.bin").stat().st_size
        scheduling = genai.SchedulerConfig()
        scheduling.cache_size, scheduling.max_num_batched_tokens = 2, 512
        self._settings = {"INFERENCE_NUM_THREADS": threads}
        self._pipeline = genai.ContinuousBatchingPipeline(
            self._folder, scheduling, "CPU", self._settings
        )

    def prepare(self, jobs: list[Job], concurrency: int) -> None:
        """Its cache serves any workload."""

    def run(self, jobs: list[Job], concurrency: int) -> tuple[int, float]:
        """The tokens made, and when the first was."""
        waiting, running, made, first_at = jobs[::-1], list[Any](), 0, 0.0
        while waiting or running:
            while waiting and len(running) < concurrency:
                token_ids, wanted = waiting.pop()
                settings = genai.GenerationConfig(max_new_tokens=wanted, ignore_eos=True)
                prompt = openvino.Tensor(np.array([token_ids]))
                running.append(self._pipeline.add_request(len(waiting), prompt, settings))
            self._pipeline.step()
            if not first_at and running[0].can_read():
                first_at = time.perf_counter()
            for handle in running[:]:
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    made += len(handle.read_all()[0].generated_ids)
                    running.remove(handle)
        return made, first_at

    def logits(self, token_ids: list[int]) -> Any:
        file = self._folder / "openvino_model.xml"
        model = openvino.Core().compile_model(file, "CPU", self._settings)
        ids = np.array([token_ids])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "beam_idx": np.zeros(1, "i"),
        }
        return model(inputs | {"position_ids": np.arange(ids.size)[None]})["logits"][0]
