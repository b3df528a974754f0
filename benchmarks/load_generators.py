"""Requests a second on one server, as `headrace bench` and perf_analyzer each report them."""

import argparse
import csv
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from scripts.server import HEADRACE, launched

_ROOT = Path(__file__).parents[1]
_SECONDS = 20
_INPUT = _ROOT / "client" / "perf_analyzer_input.json"


def by_perf_analyzer(url: str, concurrency: int, requests: int, folder: Path) -> float:
    command = [f"{_ROOT}/scripts/perf_analyzer.sh", "-m", "ensemble", "-i", "grpc", "-u", url]
    command += ["--async", "--streaming", f"--input-data={_INPUT}", "-f", f"{folder}/figures.csv"]
    command += [f"--concurrency-range={concurrency}", f"--request-count={requests}"]
    subprocess.run(command, check=True, capture_output=True)
    [row] = csv.DictReader((folder / "figures.csv").read_text().splitlines())
    return float(row["Inferences/Second"])


def by_bench(url: str, concurrency: int, requests: int, folder: Path) -> float:
    prompts = [
        {"prompt": each["text_input"][0], "max_tokens": each["max_tokens"][0]}
        for each in json.loads(_INPUT.read_text())["data"]
    ]
    (folder / "prompts.json").write_text(json.dumps(prompts))
    command = [str(HEADRACE), "bench", f"--url={url}", f"--prompts={folder}/prompts.json"]
    command += [f"--concurrency={concurrency}", f"--requests={requests}"]
    subprocess.run([*command, f"--json={folder}/figures.json"], check=True, capture_output=True)
    [level] = json.loads((folder / "figures.json").read_text())["levels"]
    return float(level["requests_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrencies", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    command = [str(HEADRACE), "serve", arguments.model, "--no-enable-prefix-caching"]
    print("| At once | `headrace bench` | perf_analyzer | Ratio |\n" + "|---" * 4 + "|")
    with launched(command) as server, tempfile.TemporaryDirectory() as folder:
        url = f"127.0.0.1:{server.ports.grpc}"
        for concurrency in arguments.concurrencies:
            # perf_analyzer rounds a run up to whole seconds, so a short one would read low.
            requests = round(_SECONDS * by_bench(url, concurrency, 4 * concurrency, Path(folder)))
            rates: dict[object, list[float]] = {by_bench: [], by_perf_analyzer: []}
            for number in range(arguments.rounds):
                for tool in (by_bench, by_perf_analyzer)[:: -1 if number % 2 else 1]:
                    rates[tool].append(tool(url, concurrency, requests, Path(folder)))
            ours, theirs = map(median, rates.values())
            print(
                f"| {concurrency} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
