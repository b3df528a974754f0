"""The tables of `versus_peers`, in Markdown."""

from math import isnan
from statistics import geometric_mean, median
from typing import Any

from benchmarks.sides import InProcess, ThroughTriton

PEERS = ("llama.cpp", "OpenVINO")


def print_report(results: dict[str, Any]) -> None:
    print(
        "\n| Weights | Workload | Headrace | llama.cpp | OpenVINO | Ratio to the best"
        " | In process | Server's cost | Of memory limit | Of arithmetic limit |\n"
        + "|---" * 10
        + "|"
    )
    ratios = []
    for weights, result in results.items():
        for workload, cell in result["cells"].items():
            speed = {side: median(runs) for side, runs in cell["runs"].items()}
            ours, bare = speed[ThroughTriton.name], speed[InProcess.name]
            ratios.append(ours / max(speed.get(peer, 0) for peer in PEERS))
            figures = [
                *(
                    _speed(speed[side]) if side in speed else "Not run"
                    for side in (ThroughTriton.name, *PEERS)
                ),
                f"**{ratios[-1]:.2f}**",
                _speed(bare),
                f"{1 - ours / bare:.0%}",
                *("Unknown" if isnan(limit) else f"{ours / limit:.0%}" for limit in cell["limits"]),
            ]
            print(f"| {weights} | {workload} | " + " | ".join(figures) + " |")
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.2f}")

    print(
        "\n| Weights | Engine | MB | KL from fp32 | Perplexity | Same top token |\n"
        + "|---" * 6
        + "|"
    )
    for weights, result in results.items():
        for side, (size, kl, perplexity, same) in result["quality"].items():
            print(
                f"| {weights} | {side} | {size / 1e6:.1f} | {abs(kl):.5f} |"
                f" {perplexity:.2f} | {same:.1%} |"
            )
    print("\nLimits in billions a second (bytes read; float32, words, paired words and bytes):")
    for weights, result in results.items():
        rates = ", ".join(f"{rate / 1e9:.0f}" for rate in result["machine"].values())
        print(f"  during {weights}: {rates}")


def _speed(tokens_a_second: float) -> str:
    return f"{tokens_a_second:.{0 if tokens_a_second >= 100 else 1}f}"
