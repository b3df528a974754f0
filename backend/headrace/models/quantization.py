"""Quantization as a transform of a checkpoint's weights. The model itself does not change."""

from collections.abc import Iterator

from torch import Tensor

from headrace.errors import InvalidOptionError
from headrace.models.architecture import Architecture, LayerSource, MatrixSource, sources_of
from headrace.models.checkpoint import Checkpoint
from headrace.models.sharding import Shard
from headrace.ops.interface import Backend
from headrace.ops.quantized import FORMATS, INT8, Format, Quantized


def read_weights(
    checkpoint: Checkpoint,
    owner: Architecture | LayerSource,
    quantization: str,
    backend: Backend,
    shard: Shard | None = None,
) -> Iterator[tuple[str, Tensor | Quantized, Tensor | None]]:
    """The name, weight and bias of each of the owner's own sources, one at a time."""
    for name, source in sources_of(owner).items():
        weight, bias = checkpoint.read(source, shard.part_of(owner, name) if shard else None)
        wanted = _format(checkpoint.architecture, name, quantization)
        if wanted and isinstance(weight, Quantized):
            if weight.format is not wanted:
                raise InvalidOptionError(
                    f"quantization is {quantization!r}, but this export is {weight.format.name}"
                    " already; leave the option out, or start from the original model"
                )
        elif wanted and isinstance(weight, Tensor) and isinstance(source, MatrixSource):
            weight = backend.quantize(weight, wanted)
        yield name, weight, bias


def _format(architecture: Architecture, name: str, quantization: str) -> Format | None:
    if quantization not in FORMATS or name == "position_embedding":
        return None
    # An error in the head goes straight into the logits, so it never gets fewer than 8 bits.
    is_head = name == "head" or (name == "embedding" and architecture.head is None)
    return INT8 if is_head else FORMATS[quantization]
