"""Refuses a model that cannot run before its weights download, and then downloads them."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from headrace.engine.limits import check_options
from headrace.errors import ModelError, NotTunedError, about_the_adapter, about_the_draft_model
from headrace.models.families import check_fallback, read_decoder, trying_fallback
from headrace.models.pooling import read_pooler, refuse_a_pooler
from headrace.models.shape import ModelShape
from headrace.options import EngineOptions
from headrace.store import hub
from headrace.store.source import Source
from headrace.system import gpus
from headrace.system.tracing import exporter_for
from headrace.text.tokenizer import Tokenizer
from headrace.weights.formats import already_quantized, read_method
from headrace.weights.lora.config import read_config


def checked_models(options: EngineOptions) -> list[Source]:
    """Like `checked_sources`, for a model that is to run on this machine."""
    if options.otlp_traces_endpoint:
        exporter_for(options.otlp_traces_endpoint).shutdown()
    if options.device == "cuda" or (options.device == "auto" and gpus.card_count()):
        _ask_torch("headrace.engine.startup.backend")
    return checked_sources(options)


def fetched(
    options: EngineOptions, sources: list[Source], show: Callable[[str], None]
) -> EngineOptions:
    """The same options with folders for names."""
    folders: dict[str, object] = {"lora_modules": checked_adapters(options)}
    folders |= {"model": sources[0].location, "tokenizer": sources[0].tokenizer_folder}
    if options.runtime_lora_dir:
        folders["runtime_lora_dir"] = hub.existing_folder(
            "runtime_lora_dir", options.runtime_lora_dir
        )
    if options.of_draft_model():
        folders["speculative"] = sources[1].location
    for each in sources:
        show(f"Fetching {each.options.model}")
        each.weights()
    return EngineOptions.resolve(dict(options) | folders)


def checked_sources(options: EngineOptions) -> list[Source]:
    """The model, and then its draft model if it has one. No weights are fetched."""
    source = Source.fetch(options)
    check_options(options, _checked_shape(source, options.tensor_parallel_size))
    tokenizer = Tokenizer(source)
    sources = [source]
    if draft := options.of_draft_model():
        with about_the_draft_model(draft.model):
            sources.append(Source.fetch(draft))
            refuse_a_pooler(sources[-1], "use a language model")
            _checked_shape(sources[-1])
            tokenizer.check_draft_model(sources[-1])
    return sources


def checked_adapters(options: EngineOptions) -> dict[str, Path]:
    """Their folders. The engine checks their weights, before it loads the model's."""
    folders = {}
    for name, place in (options.lora_modules or {}).items():
        with about_the_adapter(name):
            folders[name] = hub.fetch_adapter(place)
            read_config(folders[name])
    return folders


def _checked_shape(source: Source, ranks: int = 1) -> ModelShape:
    try:
        shape = (
            read_pooler(source) if source.pooling else read_decoder(source.folder, ranks)
        ).shape
    except NotTunedError as reason:
        check_fallback(source, reason)
        trusted = str(source.options.trust_remote_code)
        with trying_fallback(source.folder, reason):
            answer = _ask_torch("headrace.models.fallback.survey", str(source.folder), trusted)
        shape = TypeAdapter(ModelShape).validate_json(answer.splitlines()[-1])
    if source.options.quantization != "none" and read_method(source.folder):
        raise already_quantized(source.options.quantization)
    return shape


def _ask_torch(module: str, *arguments: str) -> str:
    """In another process, since torch would stay in this one's memory for as long as it serves."""
    command = [sys.executable, "-m", module, *arguments]
    # Not in the user's folder, whose files would shadow our imports.
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    if done.returncode:
        said = (done.stdout.strip() or done.stderr.strip()).splitlines()
        raise ModelError(said[-1] if said else f"{module} ended with {done.returncode}")
    return done.stdout
