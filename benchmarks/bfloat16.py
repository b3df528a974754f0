"""What `--dtype bfloat16` gains on a CPU, and what it costs in quality. In process."""

import argparse
from statistics import median

import torch

from benchmarks.quality import Judge
from benchmarks.sides import InProcess, every_logit
from benchmarks.turns import take_turns
from benchmarks.workloads import SHORT_WORKLOADS, WORKLOADS
from headrace.ops.cpu.backend import CpuBackend
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--short", action="store_true", help="workloads for a large model")
    arguments = parser.parse_args()
    if not CpuBackend(1, dtype="bfloat16").multiplies_bfloat16:
        raise SystemExit("this processor has no AVX512-BF16")
    source, workloads = (
        Source.named(arguments.model),
        SHORT_WORKLOADS if arguments.short else WORKLOADS,
    )

    judge = Judge(source.folder, 256 if arguments.short else 1024)
    quality = judge.judge(every_logit(source.folder, judge.token_ids, dtype="bfloat16"))
    torch.set_num_threads(1)
    sides, cache = [], max(workload.kv_cache_tokens for workload in workloads)
    for dtype in ("float32", "bfloat16"):
        sides.append(InProcess(source.folder, dtype=dtype, kv_cache_tokens=cache))
        sides[-1].name = dtype
    speeds = take_turns(sides, workloads, Tokenizer(source), arguments.rounds)

    print("| Workload | float32 | bfloat16 | Ratio |\n" + "|---" * 4 + "|")
    for workload in workloads:
        plain, fast = (speeds[workload.name, side.name] for side in sides)
        ratio = median(ours / theirs for ours, theirs in zip(fast, plain, strict=True))
        print(f"| {workload.name} | {median(plain):.1f} | {median(fast):.1f} | {ratio:.2f} |")
    print(f"\nKL from transformers in float32: {quality.kl:.5f}")


if __name__ == "__main__":
    main()
