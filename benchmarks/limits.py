"""What this machine can do at best, and the least time that a workload could take on it."""

import math
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import Job
from headrace.models.blocks import Experts
from headrace.models.decoder import Decoder
from headrace.ops.cpu.arithmetic import INSTRUCTION_SETS
from headrace.ops.cpu.backend import CpuBackend
from headrace.step import BLOCK_TOKENS


class Machine(NamedTuple):
    bytes_read: float
    # Operations a second, with a multiply-add as two.
    float32: float
    words: float
    paired_words: float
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


def share_of_16_bits() -> float:
    """What 16-bit weights take in memory here, of their bytes in a checkpoint."""
    is_rounded = CpuBackend(1, dtype="auto").arithmetic.weights == "int12"
    return (12 + 16 / 256) / 16 if is_rounded else 1


class Model(NamedTuple):
    decoder: Decoder
    weights: str
    weight_bytes: int

    def share_read(self, rows: int) -> float:
        """Of the weights, by one step. Rows are taken to choose their experts at random."""
        blocks = [block for each in self.decoder.layers for block in each.blocks]
        read, unread = float(self.decoder.head.token_work + self.decoder.shape.token_work), 0.0
        for block in (each for each in blocks if isinstance(each, Experts)):
            idle = block.count * (1 - block.routing.top_k / block.count) ** rows
            unread += idle * block.expert.token_work
            read += (block.count - block.routing.top_k - idle) * block.expert.token_work
        return read / (read + unread)

    def least_seconds(
        self, jobs: list[Job], concurrency: int, machine: Machine
    ) -> tuple[float, float]:
        """If only reading memory took time, and if only arithmetic did."""
        shape, backend = self.decoder.shape, CpuBackend(1, dtype="auto")
        layers = len(shape.caches)
        outputs = sum(job.output_tokens - job.untimed_prompt for job in jobs)
        lengths = [len(job.token_ids) + job.output_tokens - 1 for job in jobs]
        keys_read = sum(sum(range(len(j.token_ids), n)) for j, n in zip(jobs, lengths, strict=True))
        keys_scored = sum(length * (length + 1) // 2 for length in lengths)
        if jobs[0].untimed_prompt:
            lengths, keys_scored = [outputs], keys_read
        paged = (each for each in shape.caches if each.kind != "recurrent")
        key_bytes = sum(map(backend.block_bytes, paged)) / BLOCK_TOKENS
        weight_bytes = self.weight_bytes * (share_of_16_bits() if self.weights == "16-bit" else 1)
        weight_bytes *= self.share_read(max(concurrency, len(jobs[0].token_ids) * (outputs == 1)))
        read = outputs / concurrency * weight_bytes + keys_read * key_bytes

        usual = machine.float32 if backend.arithmetic.weights == "float32" else machine.words
        int8 = (
            machine.bytes
            if INSTRUCTION_SETS[backend.instruction_set].multiplies_bytes
            else machine.words
        )
        halves = machine.paired_words if backend.instruction_set == "avx512_winograd" else usual
        rate = {"16-bit": halves, "int8": int8, "int4": machine.bytes}[self.weights]
        head_rate = halves if self.weights == "16-bit" else int8
        # A token that gives no logits needs little of the last layer, so that is left out for all.
        needed = (layers - 1) / layers
        multiply_adds_by_rate = (
            needed * sum(lengths) * shape.token_work / rate
            + outputs * self.decoder.head.token_work / head_rate
            + sum(shape.key_work) * keys_scored / usual
        )
        # The probe has no loop for these sets' own instructions.
        is_probed = backend.instruction_set not in ("amx", "neon_dot")
        return read / machine.bytes_read, 2 * multiply_adds_by_rate if is_probed else math.nan
