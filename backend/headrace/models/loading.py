"""Builds a decoder from a checkpoint, handing each weight to the back end as it is read."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from headrace.models.architecture import Architecture, MatrixSource
from headrace.models.checkpoint import Checkpoint
from headrace.models.decoder import Decoder, Layer
from headrace.ops.interface import Backend, Matrix, Norm

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 1.0


def load_decoder(architecture: Architecture, files: Sequence[Path], backend: Backend) -> Decoder:
    checkpoint = Checkpoint(files, architecture.prefix)
    width = architecture.width

    def matrix(source: MatrixSource) -> Matrix:
        return backend.pack_matrix(*checkpoint.matrix(source))

    def table(module: str | None, rows: int) -> Matrix | None:
        return matrix(MatrixSource({module: rows}, width)) if module else None

    def norm(module: str) -> Norm:
        centered = architecture.layer_norm
        weight = checkpoint.tensor(f"{module}.weight", width)
        bias = checkpoint.tensor(f"{module}.bias", width) if centered else None
        return backend.pack_norm(weight, bias, architecture.norm_eps, centered)

    embedding = table(architecture.embedding, architecture.vocab_size)
    head = table(architecture.head, architecture.vocab_size)
    layers: list[Layer] = []
    next_report = 0.0
    for source in architecture.layers:
        if time.monotonic() >= next_report:
            _log.info("Loading weights: layer %d of %d", len(layers) + 1, len(architecture.layers))
            next_report = time.monotonic() + _PROGRESS_SECONDS
        layers.append(
            Layer(
                attention_norm=norm(source.attention_norm),
                qkv=matrix(source.qkv),
                attention_out=matrix(source.attention_out),
                attention_scale=source.attention_scale,
                mlp_norm=norm(source.mlp_norm),
                mlp_in=matrix(source.mlp_in),
                mlp_out=matrix(source.mlp_out),
            )
        )
    return Decoder(
        architecture=architecture,
        embedding=embedding,
        position_embedding=table(architecture.position_embedding, architecture.max_positions),
        layers=layers,
        final_norm=norm(architecture.final_norm),
        head=embedding if head is None else head,
    )
