from pathlib import Path

import typer

from headrace.cli.flags import Parser
from headrace.options import SourceOptions

_OPTIONS = SourceOptions.model_fields.keys() - {"model", "default_chat_template_kwargs"}


def export(context: typer.Context) -> None:
    """Write a model as one checked folder. It opens with no network."""
    parser = Parser("export", export.__doc__, "MODEL FOLDER [flags]")
    parser.add_argument("MODEL", help="A Hugging Face hub id, or a folder.")
    parser.add_argument("FOLDER", type=Path, help="A new or empty folder, or an earlier export.")
    fitting = "Fit int4 weights on text that the model writes."
    parser.add_argument("--calibrate", action="store_true", default=False, help=fitting)
    given = parser.read_options(context.args, _OPTIONS)
    model, folder, calibrate = map(given.pop, ("MODEL", "FOLDER", "calibrate"))
    options = SourceOptions.resolve({"model": model, **given})
    from headrace.engine.export import export_model  # needs torch, unlike the other commands
    from headrace.store.source import Source

    export_model(Source.fetch(options), folder, calibrate)
