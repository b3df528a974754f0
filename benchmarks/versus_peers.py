"""Headrace through Triton beside llama.cpp and OpenVINO GenAI, in each weight size.

Run it with `make bench`, on a machine that is doing nothing else.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

import transformers

from benchmarks.limits import Machine, Model, Probe
from benchmarks.peers.process import LLAMA_CPP, PeerProcess, is_the_slower_setting
from benchmarks.quality import Judge
from benchmarks.report import PEERS, print_report
from benchmarks.sides import InProcess, Side, ThroughTriton, every_logit
from benchmarks.turns import take_turns
from benchmarks.workloads import SHORT_WORKLOADS, WARM_UP, WORKLOADS, Workload
from headrace.engine.export import export_model
from headrace.models.families import read_decoder
from headrace.options import SourceOptions
from headrace.store.source import Source
from headrace.system import resources
from headrace.text.tokenizer import Tokenizer
from scripts.server import HEADRACE, launched

_QUANTIZATIONS = {"16-bit": "none", "int8": "int8", "int4": "int4"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Llama, a Granite mixture, or with --no-openvino Qwen3.5's smallest",
    )
    parser.add_argument("--no-openvino", action="store_true")
    parser.add_argument("--weights", nargs="+", choices=_QUANTIZATIONS, default=_QUANTIZATIONS)
    parser.add_argument("--workloads", nargs="+", default=[each.name for each in WORKLOADS])
    parser.add_argument("--short", action="store_true", help="smaller workloads, for large models")
    parser.add_argument("--plain", action="store_true", help="do not calibrate our int4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="keep the figures here, for benchmarks.plot")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()

    source = Source.named(arguments.model)
    source.weights()
    judge = Judge(source.folder, 256 if arguments.short else 1024)
    offered = SHORT_WORKLOADS if arguments.short else WORKLOADS
    workloads = tuple(each for each in offered if each.name in arguments.workloads)
    results = {}
    for weights in arguments.weights:
        results[weights] = compare(source.folder, weights, workloads, judge, arguments)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    print_report(results)


def compare(
    original: Path,
    weights: str,
    workloads: tuple[Workload, ...],
    judge: Judge,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    threads, tokenizer = resources.usable_cores(), Tokenizer(Source.named(original))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, probe = scratch / "model", Probe(scratch, threads)
        options = SourceOptions(model=str(original)).changed(quantization=_QUANTIZATIONS[weights])
        export_model(
            Source.fetch(options), folder, calibrate=weights == "int4" and not arguments.plain
        )
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        quality = {"Headrace": (size, *judge.judge(every_logit(folder, judge.token_ids)))}
        peers = [
            PeerProcess(name, "llamacpp", original, weights, threads=threads, **settings)
            for name, settings in LLAMA_CPP.items()
        ]
        if not arguments.no_openvino:
            peers.append(
                PeerProcess("OpenVINO", "openvino_genai", original, weights, threads=threads)
            )
        for peer in map(stack.enter_context, map(closing, peers)):
            if peer.name in PEERS:
                quality[peer.name] = (peer.weight_bytes, *judge.judge(peer.logits(judge.token_ids)))
        # No more than the workloads need, since every side is in memory at once.
        pool = max(each.kv_cache_tokens for each in (*workloads, WARM_UP))
        command = [str(HEADRACE), "serve", str(folder), f"--kv-cache-tokens={pool}"]
        server = stack.enter_context(launched(command))
        ours: list[Side] = [
            ThroughTriton(f"127.0.0.1:{server.ports.grpc}"),
            InProcess(folder, kv_cache_tokens=pool),
        ]
        probes: list[Machine] = []
        speeds = take_turns(
            [*ours, *peers],
            workloads,
            tokenizer,
            arguments.rounds,
            is_the_slower_setting,
            after_turn=lambda: probes.append(probe.measure()),
        )

    machine = Machine(*map(median, zip(*probes, strict=True)))
    model, cells = Model(read_decoder(original), weights, size), {}
    for workload in workloads:
        jobs = workload.jobs(tokenizer, 0)
        least = model.least_seconds(jobs, workload.concurrency, machine)
        runs = {side: runs for (name, side), runs in speeds.items() if name == workload.name}
        settings = [runs.pop(name, []) for name in LLAMA_CPP]
        runs["llama.cpp"] = max(filter(None, settings), key=lambda each: (len(each), median(each)))
        cells[workload.name] = {
            "runs": runs,
            "limits": [workload.counted_tokens(jobs) / seconds for seconds in least],
        }
    return {"cells": cells, "quality": quality, "machine": machine._asdict()}


if __name__ == "__main__":
    main()
