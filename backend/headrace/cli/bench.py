import asyncio
import itertools
import json
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from headrace.cli.talking import ApiKey, TritonModel, Url
from headrace.errors import HeadraceError, InvalidOptionError, brief
from headrace.launch.repository import ENSEMBLE
from headrace_client import DEFAULT_URL, AsyncClient
from headrace_client.load import report
from headrace_client.load.prompts import read_prompts, synthetic
from headrace_client.load.summary import Summary, Targets, summarize
from headrace_client.load.traffic import Level, Traffic

_PICTURES = (".png", ".svg", ".pdf")
_MOST = 100_000
_Number = TypeVar("_Number", int, float)


def bench(
    url: Url = DEFAULT_URL,
    triton_model: TritonModel = ENSEMBLE,
    api_key: ApiKey = None,
    concurrency: Annotated[
        str | None, typer.Option(help="Numbers of requests to keep open. Default: 1,4,16.")
    ] = None,
    rate: Annotated[
        str | None, typer.Option(help="Instead: Poisson arrivals a second, such as 0.5,1,2.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, help="At each level. Default: 4 a user, or 30 seconds' worth; at least 16."
        ),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="JSON Lines, ShareGPT JSON, or text with a prompt a line.")
    ] = None,
    input_tokens: Annotated[int, typer.Option(min=1, help="Of a synthetic prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="Unless the file says.")] = 64,
    ignore_eos: Annotated[bool, typer.Option(help="Every answer runs to its length.")] = True,
    target_ttft_ms: Annotated[
        float | None, typer.Option(min=0, help="An effective request's first token is this soon.")
    ] = None,
    target_itl_ms: Annotated[
        float | None, typer.Option(min=0, help="Its mean time between tokens is at most this.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats the prompts and arrivals.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write all figures.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw latency against throughput.")] = None,
) -> None:
    """Load a running server, and report throughput and latency."""
    levels, targets = _levels(concurrency, rate, requests), Targets(target_ttft_ms, target_itl_ms)
    _check_outputs(prompts, json_file, plot)
    rng, notes = random.Random(seed), Console(stderr=True, markup=False, soft_wrap=True)
    source = synthetic(input_tokens, rng)
    if prompts is not None:
        saved = read_prompts(prompts)
        source = itertools.cycle(saved)
        repeat = len(saved) < sum(level.requests for level in levels)
        notes.print(f"{len(saved)} prompts" + "; they repeat, and may hit the cache" * repeat)
    summaries: list[Summary] = []

    async def sweep() -> None:
        async with AsyncClient(url, triton_model, api_key) as client:
            await client.generate("Hello", max_tokens=2)  # connects and warms up
            for level in levels:
                batch = list(itertools.islice(source, level.requests))
                with _progress(notes, level) as advance:
                    traffic = Traffic(client, output_tokens, ignore_eos, advance)
                    timings, seconds = await traffic.run(level, batch, rng)
                summaries.append(summarize(level, timings, seconds, targets))

    try:
        asyncio.run(sweep())
    finally:  # after Ctrl-C too, the levels that were finished are kept
        if summaries:
            Console().print(report.table(summaries))
            _save(summaries, targets, json_file, plot)
    if errors := [item for summary in summaries for item in summary.errors.items()]:
        failed = sum(count for _, count in errors)
        raise HeadraceError(f"{failed} of the requests failed, the first with: {errors[0][0]}")


def _levels(concurrency: str | None, rate: str | None, requests: int | None) -> list[Level]:
    if rate is None:
        users = _numbers("--concurrency", "1,4,16" if concurrency is None else concurrency, int)
        return [Level(requests or max(16, 4 * each), concurrency=each) for each in users]
    if concurrency is not None:
        raise InvalidOptionError("give --concurrency or --rate, not both")
    return [
        Level(requests or max(16, round(30 * each)), rate=each)
        for each in _numbers("--rate", rate, float)
    ]


def _numbers(flag: str, text: str, kind: type[_Number]) -> list[_Number]:
    with suppress(ValueError):
        numbers = [kind(word) for word in text.split(",")]
        if all(0 < number <= _MOST for number in numbers):
            return numbers
    wanted = f"{'whole ' * (kind is int)}numbers above 0 and up to {_MOST}, such as 1,4,16"
    raise InvalidOptionError(f"{flag} is {brief(text)}; it must be {wanted}")


def _check_outputs(prompts: Path | None, json_file: Path | None, plot: Path | None) -> None:
    """Before the run, so that its figures are not lost after it."""
    if plot and plot.suffix.lower() not in _PICTURES:
        raise InvalidOptionError(f"--plot is {plot}; it must end in one of {', '.join(_PICTURES)}")
    if plot and not find_spec("matplotlib"):
        raise InvalidOptionError("--plot needs matplotlib; run: pip install matplotlib")
    for flag, file in (("--json", json_file), ("--plot", plot)):
        if file and (
            file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK)
        ):
            raise InvalidOptionError(f"{flag} is {file}, which cannot be written")
    files = [file.resolve() for file in (prompts, json_file, plot) if file]
    if len(set(files)) < len(files):
        raise InvalidOptionError("--prompts, --json and --plot must name different files")


@contextmanager
def _progress(console: Console, level: Level) -> Iterator[Callable[[], None]]:
    columns = ("{task.description:>14}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Seldom redrawn, since the server may share these cores.
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        yield partial(progress.advance, progress.add_task(str(level), total=level.requests))


def _save(
    summaries: list[Summary], targets: Targets, json_file: Path | None, plot: Path | None
) -> None:
    try:
        if json_file:
            levels = [asdict(summary) for summary in summaries]
            figures = {"targets": asdict(targets), "levels": levels}
            json_file.write_text(json.dumps(figures, indent=2) + "\n")
        if plot:
            report.draw(summaries, plot)
    except OSError as error:
        raise HeadraceError(f"cannot write the results: {error}") from error
