"""Sides take turns at the same jobs, so that the machine's moods fall on all alike."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence

from benchmarks.sides import Side
from benchmarks.workloads import WARM_UP, Workload
from headrace.text.tokenizer import Tokenizer

# By workload and side, a figure for each run.
Speeds = dict[tuple[str, str], list[float]]


def take_turns(
    sides: Sequence[Side],
    workloads: Sequence[Workload],
    tokenizer: Tokenizer,
    rounds: int,
    sits_out: Callable[[Speeds, Workload, Side], bool] = lambda *_: False,
    after_turn: Callable[[], None] = lambda: None,
) -> Speeds:
    for side in sides:
        side.run(WARM_UP.jobs(tokenizer, 0), WARM_UP.concurrency)
    speeds: Speeds = defaultdict(list)
    for workload in workloads:
        for number in range(rounds * workload.runs_a_round):
            jobs, first = workload.jobs(tokenizer, number), number % len(sides)
            for side in (*sides[first:], *sides[:first]):
                if not sits_out(speeds, workload, side):
                    speed = workload.counted_tokens(jobs) / side.run(jobs, workload.concurrency)
                    speeds[workload.name, side.name].append(speed)
                    print(f"{workload.name}, {side.name}: {speed:.1f}", file=sys.stderr)
            after_turn()
    return speeds
