"""Engines on random weights that are made on the device, with no files."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import LlamaConfig

from headrace.engine.assembly import assemble_on
from headrace.engine.core import Engine
from headrace.engine.defaults import GenerationDefaults
from headrace.engine.intake import Intake
from headrace.engine.request import Abort, Request, Token
from headrace.models.architecture import (
    Architecture,
    LayerSource,
    MatrixSource,
    Source,
    sources_of,
)
from headrace.models.blueprint import Blueprint
from headrace.models.decoder import Decoder, Layer
from headrace.models.families import llama
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.interface import Backend
from headrace.options import EngineOptions
from headrace.sampling_params import SamplingParams


def architecture_of(settings: dict[str, Any]) -> Architecture:
    return llama.describe(LlamaConfig(**settings))


def random_decoder(architecture: Architecture, backend: Backend) -> Decoder:
    def packed(source: Source) -> Any:
        if isinstance(source, MatrixSource):
            weight = torch.empty(source.outputs, source.inputs, device=backend.device)
            return backend.pack_matrix(weight.normal_(0, source.inputs**-0.5))
        return backend.pack_norm(torch.ones(source.width), None, architecture.norm_eps, False)

    def weights_of(owner: Architecture | LayerSource) -> dict[str, Any]:
        return {name: packed(source) for name, source in sources_of(owner).items()}

    layers = [Layer(**weights_of(layer)) for layer in architecture.layers]
    return Decoder(architecture=architecture, layers=layers, **weights_of(architecture))


def with_layers(decoder: Decoder, count: int) -> Decoder:
    architecture = replace(decoder.architecture, layers=decoder.architecture.layers[:count])
    return replace(decoder, architecture=architecture, layers=decoder.layers[:count])


def engine_for(decoder: Decoder, backend: CudaBackend, **options: Any) -> tuple[Intake, Engine]:
    blueprint = Blueprint(decoder.architecture.shape, "the tuned decoder", lambda _: decoder)
    parts = assemble_on(backend, blueprint, EngineOptions(**options), GenerationDefaults(), None)
    if backend.kernels.failures:
        raise RuntimeError(f"kernels failed their checks: {backend.kernels.failures}")
    return parts


def random_prompts(lengths: Sequence[int], vocab_size: int) -> list[list[int]]:
    """New ones each time, so that none is in the cache."""
    return [random.choices(range(vocab_size), k=length) for length in lengths]


def generate(
    parts: tuple[Intake, Engine], prompts: Sequence[Sequence[int]], params: SamplingParams
) -> list[list[Token]]:
    intake, engine = parts
    tokens: dict[Request, list[Token]] = {intake.prepare(each, params): [] for each in prompts}
    for request in tokens:
        engine.add(request)
    while engine.requests:
        for event in engine.step():
            if isinstance(event, Abort):
                raise RuntimeError(event.message)
            tokens[event.request].append(event)
    return list(tokens.values())
