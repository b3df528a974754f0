import os
import shutil
from pathlib import Path

import typer

from headrace.cli.flags import Parser
from headrace.cli.running import show
from headrace.errors import InvalidOptionError
from headrace.launch.repository import POOLERS, USUAL_NAMES, Names, write_pooler, write_repository
from headrace.options import EngineOptions
from headrace.text.torchless import keep_torch_out


def repository(context: typer.Context) -> None:
    """Write the Triton models for a Triton of your own."""
    parser = Parser("repository", repository.__doc__, "MODEL FOLDER [flags]")
    parser.add_argument("MODEL", help="A Hugging Face hub id, or a folder.")
    parser.add_argument("FOLDER", type=Path, help="A model repository, new or with other models.")
    named = "The main model's name, and the start of the other models' names."
    parser.add_argument("--name", default=None, help=named)
    given = parser.read_options(context.args, EngineOptions.model_fields.keys() - {"model"})
    model, folder, name = map(given.pop, ("MODEL", "FOLDER", "name"))
    names = USUAL_NAMES if name is None else Names.starting_with(name)
    options = _with_absolute_paths(EngineOptions.resolve({"model": model, **given}))
    if name is None and os.path.lexists(folder / names.llmapi):  # NVIDIA's own, say
        names = names._replace(llmapi=f"{names.ensemble}_llmapi")
    keep_torch_out()
    from headrace.launch.preflight import checked_adapters, checked_sources  # slow to import

    pooling = checked_sources(options)[0].pooling
    written = [name or POOLERS[pooling.task]] if pooling else list(names)
    if taken := [each for each in written if os.path.lexists(folder / each)]:
        raise InvalidOptionError(
            f"{folder} already has {', '.join(taken)}; give another --name, or remove those first"
        )
    checked_adapters(options)
    # Defaults are left out, so that variables where Triton runs can still change them.
    usual = {each.name: str(each.default) for each in options.declared() if each.name != "model"}
    parameters = {
        key: value
        for key, value in options.to_parameters().items()
        if given.get(key) is not None or value != usual.get(key)
    }
    try:
        if pooling:
            write_pooler(folder, parameters, written[0], pooling.task)
        else:
            write_repository(folder, parameters, names)
    except OSError as error:
        for each in written:  # a part of them would stop Triton from starting
            shutil.rmtree(folder / each, ignore_errors=True)
        raise InvalidOptionError(
            f"cannot write to {folder}: {error.strerror}; give another folder"
        ) from None
    show(f"Wrote to {folder}: {', '.join(written)}")


def _with_absolute_paths(options: EngineOptions) -> EngineOptions:
    """Triton will not run in this folder."""
    draft = ["speculative"] if options.of_draft_model() else []
    named = ("model", "tokenizer", "chat_template", "runtime_lora_dir", *draft)
    paths = {name: _absolute(given) for name in named if (given := getattr(options, name))}
    modules = {name: _absolute(place) for name, place in (options.lora_modules or {}).items()}
    return options.changed(**paths, lora_modules=modules)


def _absolute(given: str) -> str:
    # Not pathlib, which raises on a template that is too long to be a file's name.
    path = os.path.expanduser(given)  # noqa: PTH111
    exists = os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])  # noqa: PTH110, PTH112
    return str(Path(path).absolute()) if exists else given
