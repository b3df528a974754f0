"""Keeps one peer loaded, and answers a JSON command a line."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Job(NamedTuple):
    token_ids: list[int]
    output_tokens: int


def built(path: Path, build: Callable[[Path], object]) -> Path:
    """Converts a model once. A conversion that was cut short is not taken for a whole one."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        build(partial := path.with_name(path.name + ".partial"))
        partial.rename(path)
    return path


def answers(peer: Any) -> Iterator[dict[str, Any]]:
    yield {"weight_bytes": peer.weight_bytes}
    for command in map(json.loads, sys.stdin):
        if "logits_file" in command:
            np.save(command["logits_file"], peer.logits(command["token_ids"]))
            yield {}
            continue
        jobs = [Job(*job) for job in command["jobs"]]
        peer.prepare(jobs, command["concurrency"])
        start = time.perf_counter()
        tokens, first_at = peer.run(jobs, command["concurrency"])
        end = time.perf_counter()
        yield {"seconds": end - start, "after_first_token": end - first_at, "tokens": tokens}


if __name__ == "__main__":
    # The peers print; only our answers may reach the pipe.
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, folder, cache, weights, settings = sys.argv[1:]
    load = import_module(f"benchmarks.peers.{module}").Peer
    for answer in answers(load(Path(folder), Path(cache), weights, **json.loads(settings))):
        print(json.dumps(answer), file=pipe, flush=True)
