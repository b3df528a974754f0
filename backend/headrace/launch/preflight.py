"""Refuses a model that cannot run before its weights download, and then downloads them."""

import subprocess
import sys
from collections.abc import Callable

from headrace.errors import ModelError, NotTunedError, about_the_draft_model
from headrace.models.families import check_not_quantizing, read_decoder
from headrace.options import EngineOptions
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer


def fetch_checked(options: EngineOptions, show: Callable[[str], None]) -> EngineOptions:
    """The same options with folders for names, so that Triton's processes need no network."""
    sources = checked_sources(options)
    folders = {"model": sources[0].folder, "tokenizer": sources[0].tokenizer_folder}
    if options.of_draft_model():
        folders["speculative"] = sources[1].folder
    for each in sources:
        show(f"Fetching {each.options.model}")
        each.weights()
    return EngineOptions.resolve(dict(options) | folders)


def checked_sources(options: EngineOptions) -> list[Source]:
    """The model, and then its draft model if it has one. No weights are fetched."""
    source = Source.fetch(options)
    _check(source, options.tensor_parallel_size)
    tokenizer = Tokenizer(source)
    sources = [source]
    if draft := options.of_draft_model():
        with about_the_draft_model(draft.model):
            sources.append(Source.fetch(draft))
            _check(sources[-1])
            tokenizer.check_draft_model(sources[-1])
    return sources


def _check(source: Source, ranks: int = 1) -> None:
    try:
        read_decoder(source.folder, ranks)
    except NotTunedError as reason:
        check_not_quantizing(source.options.quantization, reason)
        _survey(source)


def _survey(source: Source) -> None:
    """In another process, since torch would stay in this one's memory for as long as it serves."""
    command = [sys.executable, "-m", "headrace.models.fallback.survey", str(source.folder)]
    command.append(str(source.options.trust_remote_code))
    # Not in the user's folder, whose files would shadow our imports.
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    if done.returncode:
        said = (done.stdout.strip() or done.stderr.strip()).splitlines()
        raise ModelError(said[-1] if said else f"checking the model ended with {done.returncode}")
