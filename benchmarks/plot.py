"""Draws the figures that `versus_peers --json` kept: python -m benchmarks.plot FIGURES PICTURE"""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.report import PEERS
from benchmarks.sides import ThroughTriton

_COLOURS = dict(zip((ThroughTriton.name, *PEERS), ("#0b6fa4", "#9aa5ad", "#d9a441"), strict=True))


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    workloads = list(next(iter(results.values()))["cells"])
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for column, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(1, len(workloads), column, title=workload)
        for shift, (side, colour) in enumerate(_COLOURS.items(), -1):
            speeds = [median(each["cells"][workload]["runs"][side]) for each in results.values()]
            places = [place + 0.28 * shift for place in range(len(speeds))]
            bars = axes.bar(places, speeds, 0.27, color=colour, label=side if column == 1 else None)
            axes.bar_label(bars, fmt="%.0f", fontsize=7)
        axes.set_xticks(range(len(results)), list(results))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("tokens a second", fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
