import sys

import typer

from headrace.cli.bench import bench
from headrace.cli.chat import chat
from headrace.cli.export import export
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
)
for command in (serve, gateway, generate, chat, bench, export, repository):
    app.command()(command)


def main() -> None:
    log_to_standard_output()
    try:
        app()
    except (HeadraceError, ClientError) as error:
        sys.exit(f"headrace: {error}")
