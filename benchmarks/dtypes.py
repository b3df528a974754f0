"""What each `--dtype` and `--kv-cache-dtype` gains on a CPU, and costs in quality. In process."""

import argparse
from statistics import median

import torch

from benchmarks.quality import Judge
from benchmarks.sides import InProcess, every_logit
from benchmarks.turns import take_turns
from benchmarks.workloads import SHORT_WORKLOADS, WORKLOADS
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer

_USUAL = ["dtype=float32", "dtype=auto", "dtype=bfloat16", "kv_cache_dtype=int8"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--options", nargs="+", default=_USUAL, help="one for each side")
    parser.add_argument("--rounds", type=int, default=3, help="0 measures the quality alone")
    parser.add_argument("--short", action="store_true", help="workloads for a large model")
    parser.add_argument("--tokens", type=int, default=1024, help="of the text that is judged")
    parser.add_argument("--every", type=int, default=1, help="judge one token in so many")
    arguments = parser.parse_args()
    source = Source.named(arguments.model)
    source.weights()
    settings = {each: dict([each.split("=")]) for each in arguments.options}

    judge = Judge(source.folder, arguments.tokens, arguments.every)
    torch.set_num_threads(1)
    print("| Option | KL from fp32 | Same top token |\n" + "|---" * 3 + "|")
    for name, options in settings.items():
        quality = judge.judge(
            every_logit(source.folder, judge.token_ids, arguments.every, **options)
        )
        print(f"| {name} | {abs(quality.kl):.6f} | {quality.same_top:.1%} |")
    if not arguments.rounds:
        return

    workloads = SHORT_WORKLOADS if arguments.short else WORKLOADS
    sides, cache = [], max(workload.kv_cache_tokens for workload in workloads)
    for name, options in settings.items():
        sides.append(InProcess(source.folder, kv_cache_tokens=cache, **options))
        sides[-1].name = name
    speeds = take_turns(sides, workloads, Tokenizer(source), arguments.rounds)
    print("\nTokens a second, and the median of the ratios to the first side in each turn:\n")
    print("| Workload | " + " | ".join(settings) + " |\n" + "|---" * (len(sides) + 1) + "|")
    for workload in workloads:
        runs = [speeds[workload.name, side.name] for side in sides]
        ratios = [median(a / b for a, b in zip(each, runs[0], strict=True)) for each in runs]
        cells = [
            f"{median(each):.1f} ({ratio:.2f})" for each, ratio in zip(runs, ratios, strict=True)
        ]
        print(f"| {workload.name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
