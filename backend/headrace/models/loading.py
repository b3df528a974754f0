"""Builds a decoder from a checkpoint, handing each weight to the back end as it is read."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.models.architecture import Architecture, LayerSource, MatrixSource, Source, sources_of
from headrace.models.checkpoint import Checkpoint
from headrace.models.decoder import Decoder, Layer
from headrace.ops.interface import Backend

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 1.0


def load_decoder(architecture: Architecture, files: Sequence[Path], backend: Backend) -> Decoder:
    checkpoint = Checkpoint(files, architecture)

    def pack(source: Source) -> Any:
        weight, bias = checkpoint.read(source)
        if isinstance(source, MatrixSource):
            return backend.pack_matrix(weight, bias)
        weight = weight.float() + architecture.norm_offset
        return backend.pack_norm(weight, bias, architecture.norm_eps, architecture.layer_norm)

    def weights_of(owner: Architecture | LayerSource) -> dict[str, Any]:
        return {name: pack(source) for name, source in sources_of(owner).items()}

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
