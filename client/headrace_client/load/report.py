"""Summaries as a table and as a picture."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from headrace_client.load.summary import Spread, Summary

_RANKS = ("p50", "p90", "p99")


def table(summaries: Sequence[Summary]) -> Table:
    rows = [_cells(summary) for summary in summaries]
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in rows[0]:
        result.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        result.add_row(*row.values())
    return result


def draw(summaries: Sequence[Summary], file: Path) -> None:
    from matplotlib.figure import Figure  # an extra

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_load = sorted(summaries, key=lambda summary: summary.level.load)
    panels = {"Time to first token, ms": "ttft_ms", "Time between tokens, ms": "itl_ms"}
    for column, (title, name) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, 2, column, title=title, xlabel="Output tokens a second")
        measured = [summary for summary in by_load if getattr(summary, name)]
        speeds = [summary.output_tokens_per_second for summary in measured]
        for rank in _RANKS:
            axes.plot(
                speeds, [getattr(summary, name)[rank] for summary in measured], "o-", label=rank
            )
        for summary, speed in zip(measured, speeds, strict=True):
            point = (speed, getattr(summary, name)["p99"])
            axes.annotate(
                str(summary.level), point, (0, 8), textcoords="offset points", ha="center"
            )
        axes.margins(0.12)
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(file, dpi=110)


def _cells(summary: Summary) -> dict[str, str]:
    cells = {
        "At\nonce" if summary.level.concurrency else "Rate": f"{summary.level.load:g}",
        "Requests\na second": f"{summary.requests_per_second:.2f}",
        "Tokens\na second": f"{summary.output_tokens_per_second:.0f}",
        "First token, ms\np50/p90/p99": _percentiles(summary.ttft_ms, 0),
        "Between tokens, ms\np50/p90/p99": _percentiles(summary.itl_ms, 1),
    }
    if summary.effective_requests_per_second is not None:
        cells["Effective\na second"] = f"{summary.effective_requests_per_second:.2f}"
    return cells


def _percentiles(spread: Spread, digits: int) -> str:
    return "/".join(f"{spread[rank]:.{digits}f}" for rank in _RANKS) if spread else "-"
