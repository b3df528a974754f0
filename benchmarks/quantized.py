"""Published quantized checkpoints: their memory, and their speed beside our own int4.

A GGUF file also runs on llama.cpp, in the environment that `make bench` builds.
"""

import argparse
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.peers.process import LLAMA_CPP, PeerProcess, is_the_slower_setting
from benchmarks.sides import InProcess, Side, ThroughTriton
from benchmarks.turns import take_turns
from benchmarks.workloads import SHORT_WORKLOADS, WARM_UP, WORKLOADS, Workload
from headrace.models.loader import find_loader
from headrace.ops.cpu.backend import CpuBackend
from headrace.store.source import Source
from headrace.system import allocator, resources
from headrace.text.tokenizer import Tokenizer
from scripts.server import HEADRACE, launched

_OURS = "our int4"


def memory_of(model: str) -> tuple[float, float]:
    """What its weights take once loaded, and at the peak, each over the size of its files."""
    code = f"import sys, {__spec__.name} as own; own.print_memory(sys.argv[1])"
    kept, peak = subprocess.check_output([sys.executable, "-c", code, model], text=True).split()
    return float(kept), float(peak)


def print_memory(model: str) -> None:
    """In a process of its own, so that no freed memory is there to be used again."""

    def resident(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    source, backend = Source.named(model), CpuBackend(resources.usable_cores(), dtype="auto")
    loader, size = find_loader(source), sum(file.stat().st_size for file in source.weights())
    allocator.release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before, _model = resident("VmRSS"), loader.load(backend, 2)
    print(*((resident(field) - before) / size for field in ("VmRSS", "VmHWM")))


def compare(model: str, workloads: list[Workload], arguments: argparse.Namespace) -> None:
    source, pool = Source.named(model), max(w.kv_cache_tokens for w in (*workloads, WARM_UP))
    original = Source.named(arguments.original)
    with ExitStack() as stack:
        sides: list[Side] = []
        for name, own, quantization in (
            (model, model, "none"),
            (_OURS, arguments.original, "int4"),
        ):
            if arguments.in_process:
                sides.append(InProcess(own, kv_cache_tokens=pool, quantization=quantization))
            else:
                flags = [f"--kv-cache-tokens={pool}", f"--quantization={quantization}"]
                server = stack.enter_context(launched([HEADRACE, "serve", own, *flags]))
                sides.append(ThroughTriton(f"127.0.0.1:{server.ports.grpc}"))
            sides[-1].name = name
        has_peer = source.gguf and not arguments.no_peer
        for name, settings in LLAMA_CPP.items() if has_peer else ():
            file, threads = str(source.gguf[0]), resources.usable_cores()
            peer = PeerProcess(name, "llamacpp", original.folder, file, threads=threads, **settings)
            sides.append(stack.enter_context(closing(peer)))
        speeds = take_turns(
            sides, workloads, Tokenizer(original), arguments.rounds, is_the_slower_setting
        )
    for workload in workloads:
        own_runs = speeds[workload.name, model]
        line = f"  {workload.name}: {median(own_runs):.1f} tokens/s"
        settings_runs = filter(None, (speeds.get((workload.name, name)) for name in LLAMA_CPP))
        best = max(settings_runs, key=lambda runs: (len(runs), median(runs)), default=None)
        for name, runs in ((_OURS, speeds[workload.name, _OURS]), ("llama.cpp", best)):
            if runs:
                ratios = (own / other for own, other in zip(own_runs, runs, strict=False))
                line += f", {median(ratios):.2f} of {name}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="the model that they were made from")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--workloads", nargs="+", default=["solo", "chat", "prefill"])
    parser.add_argument("--short", action="store_true", help="smaller workloads, for large models")
    parser.add_argument("--in-process", action="store_true", help="rather than through Triton")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    offered = SHORT_WORKLOADS if arguments.short else WORKLOADS
    for model in arguments.checkpoints:
        kept, peak = memory_of(model)
        print(f"{model}: memory {kept:.2f} of its files, and {peak:.2f} at the peak", flush=True)
        compare(model, [each for each in offered if each.name in arguments.workloads], arguments)


if __name__ == "__main__":
    main()
