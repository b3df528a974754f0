"""Builds a decoder from a checkpoint, handing each weight to the back end as it is read."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from headrace.models.architecture import Architecture, LayerSource
from headrace.models.checkpoint import Checkpoint
from headrace.models.decoder import Decoder, Layer
from headrace.models.quantization import read_weights
from headrace.models.sharding import Shard
from headrace.ops.interface import Backend
from headrace.ops.quantized import Quantized

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 1.0


def load_decoder(
    architecture: Architecture,
    quantization: str,
    files: Sequence[Path],
    backend: Backend,
    shard: Shard | None = None,
) -> Decoder:
    checkpoint = Checkpoint(files, architecture)

    def pack(weight: Tensor | Quantized, bias: Tensor | None) -> Any:
        if isinstance(weight, Quantized) or weight.ndim == 2:
            return backend.pack_matrix(weight, bias)
        weight = weight.float() + architecture.norm_offset
        return backend.pack_norm(weight, bias, architecture.norm_eps, architecture.layer_norm)

    def weights_of(owner: Architecture | LayerSource) -> dict[str, Any]:
        weights = read_weights(checkpoint, owner, quantization, backend, shard)
        return {name: pack(weight, bias) for name, weight, bias in weights}

    # The largest tensors go first, while there is the most room for the file's copy beside ours.
    outer = weights_of(checkpoint.architecture)
    outer.setdefault("head", outer["embedding"])
    layers: list[Layer] = []
    next_report = 0.0
    for source in architecture.layers:
        if time.monotonic() >= next_report:
            _log.info("Loading weights: layer %d of %d", len(layers) + 1, len(architecture.layers))
            next_report = time.monotonic() + _PROGRESS_SECONDS
        layers.append(Layer(**weights_of(source)))
    return Decoder(architecture=architecture, layers=layers, **outer)
