"""What this machine can do at best, and the least time that a workload could take on it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import Job
from headrace.models.shape import ModelShape
from headrace.ops.cpu.backend import CpuBackend
from headrace.step import BLOCK_TOKENS


class Machine(NamedTuple):
    bytes_read: float
    # Operations a second, with a multiply-add as two.
    float32: float
    words: float
    bytes: float


class Probe:
    def __init__(self, scratch: Path, threads: int) -> None:
        self._command = [str(scratch / "limits"), str(threads)]
        flags = ["-O2", "-std=c++17", "-march=native", "-ffp-contract=fast", "-pthread"]
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(
            [os.getenv("CXX", "c++"), *flags, source, "-o", self._command[0]], check=True
        )

    def measure(self) -> Machine:
        return Machine(*map(float, subprocess.check_output(self._command).split()))


class Model(NamedTuple):
    shape: ModelShape
    head_weights: int
    weights: str
    weight_bytes: int

    def least_seconds(
        self, jobs: list[Job], concurrency: int, machine: Machine
    ) -> tuple[float, float]:
        """If only reading memory took time, and if only arithmetic did."""
        shape, layers = self.shape, len(self.shape.caches)
        outputs = sum(job.output_tokens for job in jobs)
        lengths = [len(job.token_ids) + job.output_tokens - 1 for job in jobs]
        keys_scored = sum(length * (length + 1) // 2 for length in lengths)
        keys_read = sum(sum(range(len(j.token_ids), n)) for j, n in zip(jobs, lengths, strict=True))
        key_bytes = sum(map(CpuBackend(1).block_bytes, shape.caches)) / BLOCK_TOKENS
        read = outputs / concurrency * self.weight_bytes + keys_read * key_bytes

        rate = {"16-bit": machine.float32, "int8": machine.words, "int4": machine.bytes}[
            self.weights
        ]
        head_rate = machine.float32 if self.weights == "16-bit" else machine.words
        # A token that gives no logits needs little of the last layer, so that is left out for all.
        needed = (layers - 1) / layers
        multiply_adds_by_rate = (
            needed * sum(lengths) * shape.token_work / rate
            + outputs * self.head_weights / head_rate
            + sum(shape.key_work) * keys_scored / machine.float32
        )
        return read / machine.bytes_read, 2 * multiply_adds_by_rate
