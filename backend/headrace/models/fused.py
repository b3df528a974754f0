"""Where an export keeps each weight. These names are format 1, and must never change."""

from dataclasses import replace
from typing import Any

from headrace.models.architecture import (
    Architecture,
    LayerSource,
    MatrixSource,
    NormSource,
    sources_of,
)


def layer_prefix(index: int) -> str:
    return f"layers.{index}."


def fused(architecture: Architecture) -> Architecture:
    """The same model, with each matrix as one [outputs, inputs] tensor named after its field."""
    layers = [
        replace(layer, **_renamed(layer, layer_prefix(index)))
        for index, layer in enumerate(architecture.layers)
    ]
    return replace(architecture, renamed_prefixes={}, layers=layers, **_renamed(architecture, ""))


def _renamed(owner: Architecture | LayerSource, prefix: str) -> dict[str, Any]:
    return {
        name: MatrixSource({prefix + name: source.outputs}, source.inputs, source.bias, fused=True)
        if isinstance(source, MatrixSource)
        else NormSource(prefix + name, source.width)
        for name, source in sources_of(owner).items()
    }
