"""What a family tells the decoder: its shape, and where its weights are in a checkpoint."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.errors import ModelError

if TYPE_CHECKING:
    from headrace.ops.interface import Activation

_ACTIVATIONS: dict[str, "Activation"] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class MatrixSource:
    """Modules whose weights are stacked into one matrix, with the outputs of each."""

    modules: dict[str, int]
    inputs: int
    bias: bool = False
    # Stored as [inputs, outputs].
    transposed: bool = False


@dataclass(frozen=True)
class LayerSource:
    attention_norm: str
    qkv: MatrixSource
    attention_out: MatrixSource
    attention_scale: float
    mlp_norm: str
    mlp_in: MatrixSource
    mlp_out: MatrixSource


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    kv_heads: int
    head_dim: int
    max_positions: int
    activation: "Activation"
    gated_mlp: bool
    norm_eps: float
    # LayerNorm with a bias, rather than RMSNorm.
    layer_norm: bool
    # None with learned positions.
    rope_frequencies: tuple[float, ...] | None

    # Checkpoints of the model without its head leave this off the names.
    prefix: str
    embedding: str
    position_embedding: str | None
    layers: list[LayerSource]
    final_norm: str
    # None if it is tied to the embedding.
    head: str | None


def activation_named(name: str) -> "Activation":
    if name not in _ACTIVATIONS:
        raise ModelError(
            f"the model's activation is {name!r}; Headrace runs {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]
