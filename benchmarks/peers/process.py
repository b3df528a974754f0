"""A peer in a process of its own, seen from the benchmark."""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.sides import Side
from benchmarks.turns import Speeds
from benchmarks.workloads import Job, Workload

_ROOT = Path(__file__).resolve().parents[2]
_ENVIRONMENT = _ROOT / ".venv-peers"
LLAMA_CPP = {
    "llama.cpp": {"flash": True, "unified": False},
    "llama.cpp, no flash attention": {"flash": False, "unified": False},
    "llama.cpp, unified cache": {"flash": True, "unified": True},
}


class PeerProcess:
    """It times itself, so the pipe costs it nothing. Converted models stay in its environment."""

    def __init__(self, name: str, module: str, folder: Path, weights: str, **settings: Any) -> None:
        self.name = name
        cache = _ENVIRONMENT / "models" / folder.name
        command = [str(_ENVIRONMENT / "bin" / "python"), "-m", "benchmarks.peers.worker", module]
        self._log = _ENVIRONMENT / f"{module}.log"
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*command, folder, cache, weights, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=_ROOT,
            )
        self.weight_bytes: int = self._answer()["weight_bytes"]

    def run(self, jobs: list[Job], concurrency: int) -> float:
        pairs = [(job.token_ids, job.output_tokens) for job in jobs]
        answer = self._ask(jobs=pairs, concurrency=concurrency)
        if answer["tokens"] != sum(job.output_tokens for job in jobs):
            raise RuntimeError(f"{self.name} gave the wrong number of tokens")
        return float(answer["after_first_token" if jobs[0].untimed_prompt else "seconds"])

    def logits(self, token_ids: list[int]) -> Tensor:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self._ask(token_ids=token_ids, logits_file=file.name)
            return torch.from_numpy(np.load(file.name))

    def close(self) -> None:
        self._process.communicate()

    def _ask(self, **command: Any) -> Any:
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self.name} failed; see {self._log}")
        return json.loads(line)


def is_the_slower_setting(speeds: Speeds, workload: Workload, side: Side) -> bool:
    """llama.cpp runs in each of its settings until one is clearly behind."""
    # For one sequence, a unified cache is no different.
    names = [n for n, s in LLAMA_CPP.items() if workload.concurrency > 1 or not s["unified"]]
    runs = {name: speeds.get((workload.name, name), []) for name in names}
    if side.name not in runs:
        return side.name in LLAMA_CPP
    if min(map(len, runs.values())) < workload.runs_a_round:
        return False
    return median(runs[side.name]) < 0.9 * max(map(median, runs.values()))
