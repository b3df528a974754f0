"""One request through Triton with and without drafts, taking turns. Outputs must be the same."""

import argparse
import time
from contextlib import ExitStack
from statistics import median

from headrace_client import Client
from scripts.server import HEADRACE, launched

_CODE = '''\
def read_levels(path):
    """Read the water levels of each gauge from a file."""
    levels = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            if not line.strip() or line.startswith("#"):
                continue
            gauge, day, value = line.split(",")
            levels.setdefault(gauge, []).append((day, float(value)))
    for gauge in levels:
        levels[gauge].sort()
    return levels
'''
_PASSAGE = (
    "The headrace carries water from the weir to the wheel. It runs almost level along the side of"
    " the valley, while the river falls away below it, so that by the time it reaches the mill it"
    " stands four metres above the stream. A sluice at its mouth keeps floods out, and a grating"
    " catches branches. Each autumn the miller drains it, digs out the silt and mends the clay"
    " lining wherever moles or frost have broken through."
)
TASKS = {
    "quote": f"Repeat this text word for word:\n\n{_PASSAGE}",
    "edit": f"Rename read_levels to load_levels in this code:\n\n```python\n{_CODE}```",
    "write": "Explain how a water mill works, and why people built them.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculative", nargs="+", default=["ngram"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--max-tokens", type=int, default=112)
    arguments = parser.parse_args()

    with ExitStack() as stack:
        clients = {}
        for drafter in (None, *arguments.speculative):
            flags = ["--kv-cache-tokens=1024", "--no-enable-prefix-caching"]
            flags += [f"--speculative={drafter}"] if drafter else []
            server = stack.enter_context(launched([HEADRACE, "serve", arguments.model, *flags]))
            clients[drafter] = stack.enter_context(Client(f"127.0.0.1:{server.ports.grpc}"))
            clients[drafter].generate("Warm up", max_tokens=8)
        print(
            "| Drafts | Task | Speed-up, whole request | After the first token |\n"
            + "|---" * 4
            + "|"
        )
        for task, prompt in TASKS.items():
            _compare(clients, task, prompt, arguments.rounds, arguments.max_tokens)


def _compare(
    clients: dict[str | None, Client], task: str, prompt: str, rounds: int, max_tokens: int
) -> None:
    seconds: dict[str | None, list[tuple[float, float]]] = {drafter: [] for drafter in clients}
    texts, messages = set(), [{"role": "user", "content": prompt}]
    for number in range(rounds):
        for drafter, client in list(clients.items())[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            stream = client.stream(messages=messages, max_tokens=max_tokens)
            times, pieces = zip(*((time.perf_counter(), each.text) for each in stream), strict=True)
            seconds[drafter].append((times[-1] - start, times[-1] - times[0]))
            texts.add("".join(pieces))
    if len(texts) > 1:
        raise RuntimeError("drafts changed the output")
    plain = seconds.pop(None)
    for drafter, runs in seconds.items():
        pairs = list(zip(plain, runs, strict=True))
        whole, later = (median(off[part] / on[part] for off, on in pairs) for part in (0, 1))
        print(f"| {drafter} | {task} | {whole:.2f} | {later:.2f} |", flush=True)


if __name__ == "__main__":
    main()
