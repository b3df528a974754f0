"""The figures of one level of load. Their names are the keys of `headrace bench --json`."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headrace_client.load.traffic import Level, Timing

# By "mean", "p50" and so on. None where nothing was measured.
Spread = dict[str, float] | None


@dataclass(frozen=True)
class Targets:
    ttft_ms: float | None = None
    itl_ms: float | None = None

    def met_by(self, timing: Timing) -> bool:
        gaps = _gaps(timing)
        starts_soon = self.ttft_ms is None or _first_token(timing) * 1000 <= self.ttft_ms
        return starts_soon and (self.itl_ms is None or sum(gaps) * 1000 <= self.itl_ms * len(gaps))


@dataclass(frozen=True)
class Summary:
    """A failed request counts in `errors` and nowhere else."""

    level: Level
    completed: int
    errors: dict[str, int]
    seconds: float
    input_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    effective_requests_per_second: float | None
    ttft_ms: Spread
    itl_ms: Spread
    latency_ms: Spread


def summarize(level: Level, timings: Sequence[Timing], seconds: float, targets: Targets) -> Summary:
    done = [timing for timing in timings if timing.error is None]
    output_tokens = sum(count for timing in done for _, count in timing.arrivals)
    effective = None if targets == Targets() else sum(map(targets.met_by, done)) / seconds
    return Summary(
        level=level,
        completed=len(done),
        errors=dict(Counter(timing.error for timing in timings if timing.error is not None)),
        seconds=seconds,
        input_tokens=sum(timing.input_tokens for timing in done),
        output_tokens=output_tokens,
        requests_per_second=len(done) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        effective_requests_per_second=effective,
        ttft_ms=_spread([_first_token(timing) for timing in done]),
        itl_ms=_spread([gap for timing in done for gap in _gaps(timing)]),
        latency_ms=_spread([timing.arrivals[-1][0] - timing.due for timing in done]),
    )


def _first_token(timing: Timing) -> float:
    return timing.arrivals[0][0] - timing.due


def _gaps(timing: Timing) -> list[float]:
    """Tokens that came in one response share the wait for it."""
    pairs = itertools.pairwise(timing.arrivals)
    return [(now - before) / count for (before, _), (now, count) in pairs for _ in range(count)]


def _spread(seconds: Sequence[float]) -> Spread:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
    return {"mean": float(values.mean()), **percentiles, "max": float(values.max())}
