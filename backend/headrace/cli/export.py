from pathlib import Path
from typing import Annotated

import typer


def export(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub id, or a folder.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder, or an earlier export.")],
) -> None:
    """Write a model as one checked folder that opens with no network."""
    from headrace.models.export import export_model  # needs torch, unlike the other commands

    export_model(model, folder)
