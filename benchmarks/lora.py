"""What adapters cost on chat: with eight of them in use, and with none in use."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles

import peft
import torch
import transformers

from benchmarks.sides import InProcess, Side, ThroughTriton
from benchmarks.turns import take_turns
from benchmarks.workloads import SHORT_WORKLOADS, WORKLOADS
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from scripts.server import HEADRACE, launched


def write_adapters(model: Path, root: Path, count: int, rank: int) -> dict[str, Path]:
    """On every linear layer, and in float32 as PEFT saves them."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules="all-linear"))
    folders = {str(number): root / str(number) for number in range(count)}
    for folder in folders.values():
        for name, weight in adapted.named_parameters():
            if ".lora_" in name:
                torch.nn.init.normal_(weight, std=0.01)
        adapted.save_pretrained(str(folder))
    return folders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--short", action="store_true", help="a smaller workload, for large models")
    parser.add_argument("--in-process", action="store_true", help="rather than through Triton")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    source = Source.named(arguments.model)
    source.weights()
    [chat] = [w for w in (SHORT_WORKLOADS if arguments.short else WORKLOADS) if w.name == "chat"]
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        adapters = write_adapters(source.folder, root, count=8, rank=16)
        cases = {
            "no adapters": ({}, [""]),
            "8 adapters in use": (adapters, list(adapters)),
            "8 adapters, none in use": (adapters, [""]),
        }
        sides: list[Side] = []
        for name, (modules, used) in cases.items():
            pool = chat.kv_cache_tokens
            if arguments.in_process:
                sides.append(
                    InProcess(source.folder, used, kv_cache_tokens=pool, lora_modules=modules)
                )
            else:
                flags = [f"--lora-modules={each}={folder}" for each, folder in modules.items()]
                command = [str(HEADRACE), "serve", str(source.folder), f"--kv-cache-tokens={pool}"]
                server = stack.enter_context(launched([*command, *flags]))
                sides.append(ThroughTriton(f"127.0.0.1:{server.ports.grpc}", used))
            sides[-1].name = name
        speeds = take_turns(sides, [chat], Tokenizer(source), arguments.rounds)
    plain = speeds["chat", "no adapters"]
    print(f"no adapters: {median(plain):.1f} tokens/s")
    for name in list(cases)[1:]:
        ratios = [own / other for own, other in zip(speeds["chat", name], plain, strict=True)]
        low, middle, high = quantiles(ratios, method="inclusive")
        print(f"{name}: {middle:.3f} of that (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
