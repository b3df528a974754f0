"""Chooses how a model runs: on the tuned decoder, or else on transformers' own modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from headrace.errors import NotTunedError
from headrace.models.families import check_not_quantizing, read_architecture
from headrace.models.loading import load_decoder
from headrace.models.shape import ModelShape, Pool
from headrace.ops.interface import Backend, Batch
from headrace.source import Source


class Model(Protocol):
    def compile(
        self, backend: Backend, pools: Sequence[Pool], max_tokens: int, max_outputs: int
    ) -> Callable[[Batch], Tensor]:
        """Makes the function from a batch to its outputs' logits. There is a pool a layer."""


@dataclass(frozen=True)
class Blueprint:
    """A model that is known to run, before any of its weights are needed."""

    shape: ModelShape
    # For the log.
    path: str
    load: Callable[[Backend], Model]


def read_blueprint(source: Source) -> Blueprint:
    folder, trusted = source.folder, source.options.trust_remote_code
    quantization = source.options.quantization
    files = partial(source.weights, verify=True)
    try:
        architecture = read_architecture(folder)
    except NotTunedError as reason:
        # These import much of transformers, which the tuned path does without.
        from headrace.models.borrowed.model import load_borrowed
        from headrace.models.borrowed.survey import survey

        check_not_quantizing(quantization, reason)
        shape = survey(folder, trusted)
        path = f"transformers' modules over paged attention, since {reason}"
        return Blueprint(
            shape, path, lambda backend: load_borrowed(folder, trusted, shape, files(), backend)
        )
    return Blueprint(
        architecture.shape,
        "the tuned decoder",
        lambda backend: load_decoder(architecture, quantization, files(), backend),
    )
