import sys
from importlib.metadata import version
from typing import Annotated

import typer

from headrace.cli.batch import batch
from headrace.cli.bench import bench
from headrace.cli.chat import chat
from headrace.cli.export import export
from headrace.cli.flags import UNPARSED
from headrace.cli.gateway import gateway
from headrace.cli.generate import generate
from headrace.cli.repository import repository
from headrace.cli.serve import serve
from headrace.errors import HeadraceError
from headrace.system.logs import log_to_standard_output
from headrace_client import ClientError

app = typer.Typer(
    help="Serve a language model through Triton Inference Server, and talk to it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # rich's tables cut long flags on a narrow terminal.
    rich_markup_mode=None,
)
for command in (serve, gateway, generate, chat, batch, bench, export, repository):
    app.command(**{} if command in (generate, chat, bench) else UNPARSED)(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _before_a_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    log_to_standard_output()
    try:
        app()
    except (HeadraceError, ClientError) as error:
        sys.exit(f"headrace: {error}")
