"""Headrace through Triton beside transformers' `generate`, taking turns; and the server's memory.

Run it on a machine that is doing nothing else.
"""

import argparse
import statistics
from pathlib import Path

from transformers.utils import logging as transformers_logging

from benchmarks.server import HEADRACE, launched
from benchmarks.sides import Side, ThroughTriton, TransformersGenerate
from benchmarks.turns import Speeds, take_turns
from benchmarks.workloads import WORKLOADS
from headrace import hub
from headrace.models.families import read_architecture
from headrace.ops.cpu.backend import CpuBackend
from headrace.source import Source
from headrace.step import blocks_for
from headrace.text.tokenizer import Tokenizer

# Room for the chat workload, yet small enough that a run touches all of it.
_POOL_TOKENS = 6144
_MEMORY_ALLOWANCE = 1.2e9
_WORKLOADS = [each for each in WORKLOADS if each.name in ("solo", "chat")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"], help="of the peer")
    parser.add_argument("--cpu-isa", default="auto", help="of Headrace")
    arguments = parser.parse_args()
    transformers_logging.disable_progress_bar()

    folder = hub.fetch_description(arguments.model)
    weight_bytes = sum(file.stat().st_size for file in hub.fetch_weights(arguments.model, folder))
    flags = [f"--kv-cache-tokens={_POOL_TOKENS}", f"--cpu-isa={arguments.cpu_isa}"]
    with launched([HEADRACE, "serve", folder, *flags]) as server:
        sides: list[Side] = [ThroughTriton(f"127.0.0.1:{server.ports.grpc}")]
        sides += [TransformersGenerate(folder, dtype) for dtype in arguments.dtypes]
        speeds = take_turns(sides, _WORKLOADS, Tokenizer(Source.named(folder)), arguments.rounds)
        resident = sum(process.memory_info().rss for process in server.processes())
    print_speeds(sides, speeds)
    print_memory(folder, weight_bytes, resident)


def print_speeds(sides: list[Side], speeds: Speeds) -> None:
    print("\nOutput tokens a second: median (lowest to highest), and Headrace's lead\n")
    print("| | " + " | ".join(workload.name for workload in _WORKLOADS) + " |")
    print("|---" * (len(_WORKLOADS) + 1) + "|")
    for side in sides:
        cells = []
        for workload in _WORKLOADS:
            runs = speeds[workload.name, side.name]
            median = statistics.median(runs)
            lead = statistics.median(speeds[workload.name, sides[0].name]) / median
            ratio = "" if side is sides[0] else f", {lead:.1f}x"
            cells.append(f"{median:.1f} ({min(runs):.1f} to {max(runs):.1f}){ratio}")
        print(f"| {side.name} | " + " | ".join(cells) + " |")


def print_memory(folder: Path, weight_bytes: int, resident: int) -> None:
    shape = read_architecture(folder)
    block_bytes = len(shape.layers) * CpuBackend(1).kv_block_bytes(shape.kv_heads, shape.head_dim)
    pool_bytes = blocks_for(_POOL_TOKENS) * block_bytes
    rest = resident - weight_bytes - pool_bytes
    print(
        f"\nResident memory of all the server's processes: {resident / 1e9:.2f} GB ="
        f" weights {weight_bytes / 1e9:.2f} + KV pool {pool_bytes / 1e9:.2f} + {rest / 1e9:.2f}"
        f" (allowed: {_MEMORY_ALLOWANCE / 1e9})"
    )


if __name__ == "__main__":
    main()
