import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import typer
from tqdm import tqdm

from headrace.batch.files import Results, count_rows, rows_of
from headrace.cli import running
from headrace.cli.arguments import ServerParser
from headrace.cli.flags import Given, flag_of
from headrace.cli.resolving import resolved
from headrace.cli.serve import start_gateway
from headrace.errors import HeadraceError, InvalidOptionError, brief
from headrace.launch.addresses import reserved_port
from headrace.options import Listed, ServerOptions
from headrace.text.torchless import keep_torch_out

_CONCURRENCY, _MOST_CONCURRENCY = 256, 4096
# From a server's URL and key to the work's end.
_Send = Callable[[str, str | None], None]


def batch(context: typer.Context) -> None:
    """Run a JSONL file of requests in OpenAI's batch format. Run it again to resume."""
    given = _parser().read(context.args)
    requests, output, url = (given.pop(name, None) for name in ("input_file", "output_file", "url"))
    if not 1 <= (concurrency := given.pop("concurrency", _CONCURRENCY)) <= _MOST_CONCURRENCY:
        raise InvalidOptionError(f"--concurrency is {concurrency}; give 1 to {_MOST_CONCURRENCY}")
    for name in given.keys() - {"api_key"} if url else ():
        raise InvalidOptionError(
            f"{flag_of(name)} is for a server of its own; leave out it or --url"
        )
    if url and not url.startswith(("http://", "https://")):
        raise InvalidOptionError(f"--url is {brief(url)}; it must begin with http:// or https://")
    running.interrupt_on_signals()
    with contextlib.ExitStack() as stack:
        options, models = _options(given, stack)
        try:
            total = count_rows(requests)
            if output.exists() and (not output.is_file() or output.samefile(requests)):
                raise InvalidOptionError(f"the output {output} must be a file of its own")
            results = Results(stack.enter_context(output.open("a+b")), output, requests)
            send = _sending(requests, results, total, concurrency)
            if results.count < total and url:
                send(url, options.api_key)
            elif results.count < total:
                _with_own_server(options, models, send)
        except OSError as error:
            raise HeadraceError(
                f"cannot use {error.filename or output}: {error.strerror}"
            ) from None
        except KeyboardInterrupt:
            sys.exit("headrace: stopped; run the same command again to go on")
    running.show(f"{output} has all {total} results, of which {results.failures} are errors")


def _parser() -> ServerParser:
    parser = ServerParser("batch", batch.__doc__, "[MODEL] -i REQUESTS -o RESULTS [flags]")
    file: dict[str, Any] = {"type": Path, "required": True, "metavar": "FILE"}
    parser.add_argument("-i", "--input-file", help="A request on each line.", **file)
    parser.add_argument("-o", "--output-file", help="Gets a result on each line.", **file)
    parser.add_argument("--url", help="A running server's HTTP address, in place of a model.")
    rows = f"Rows that are open at once. Default: {_CONCURRENCY}."
    parser.add_argument("--concurrency", type=int, metavar="N", help=rows)
    return parser


def _options(given: Given, stack: contextlib.ExitStack) -> tuple[ServerOptions, list[Listed]]:
    """Nobody else needs this server, so it takes free ports on loopback."""
    quiet = {"request_log": [os.environ.get("HEADRACE_REQUEST_LOG") or "off"]}
    options, models = resolved(quiet | given, running.show)
    ports = {f"{n}_port": stack.enter_context(reserved_port()) for n in ("http", "grpc", "metrics")}
    return options.changed(host="127.0.0.1", openai_port=0, **ports), models


def _sending(requests: Path, results: Results, total: int, concurrency: int) -> _Send:
    async def send(url: str, api_key: str | None) -> None:
        from headrace.batch.sending import Sender  # late, so that other commands start quickly

        rows = (row for row in rows_of(requests) if not results.has(row))
        work = asyncio.ensure_future(Sender(url, api_key, results).run(rows, concurrency))
        seconds = 0.5 if sys.stderr.isatty() else 10
        with tqdm(total=total, initial=results.count, unit="row", mininterval=0, miniters=0) as bar:
            while not work.done():
                await asyncio.wait([work], timeout=seconds)
                bar.set_postfix_str(f"{results.failures} errors", refresh=False)
                bar.update(results.count - bar.n)
        work.result()

    return lambda url, api_key: asyncio.run(send(url, api_key))


def _with_own_server(options: ServerOptions, models: list[Listed], send: _Send) -> None:
    keep_torch_out()
    from headrace.launch.supervisor import supervised

    outcome: Future[None] = Future()

    def work(url: str) -> None:
        try:
            send(url, options.api_key)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    with contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(supervised(models, options, running.show))
        url = start_gateway(stack, supervisor, options)
        threading.Thread(target=work, args=[url], daemon=True).start()
        supervisor.keep_serving(until=outcome.done)
    outcome.result()
