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

    @property
    def outputs(self) -> int:
        return sum(self.modules.values())


@dataclass(frozen=True)
class NormSource:
    module: str
    width: int


Source = MatrixSource | NormSource


@dataclass(frozen=True, kw_only=True)
class LayerSource:
    attention_norm: NormSource
    qkv: MatrixSource
    query_norm: NormSource | None = None
    key_norm: NormSource | None = None
    attention_out: MatrixSource
    attention_out_norm: NormSource | None = None
    mlp_norm: NormSource
    mlp_in: MatrixSource
    mlp_out: MatrixSource
    mlp_out_norm: NormSource | None = None

    attention_scale: float
    # None with learned positions.
    rope_frequencies: tuple[float, ...] | None = None
    # The newest tokens that a query sees, itself included; 0 is all.
    window: int = 0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    kv_heads: int
    head_dim: int
    max_positions: int
    activation: "Activation"
    gated_mlp: bool
    embedding_scale: float = 1.0
    norm_eps: float
    # LayerNorm with a bias, rather than RMSNorm.
    layer_norm: bool = False
    # Added to every norm's weight.
    norm_offset: float = 0.0

    # Checkpoints of the model without its head leave this off the names.
    prefix: str
    embedding: MatrixSource
    position_embedding: MatrixSource | None = None
    layers: list[LayerSource]
    final_norm: NormSource
    # None if it is tied to the embedding.
    head: MatrixSource | None


def sources_of(owner: Architecture | LayerSource) -> dict[str, Source]:
    """Its own weights by field name, without those of its layers."""
    return {name: value for name, value in vars(owner).items() if isinstance(value, Source)}


def activation_named(name: str) -> "Activation":
    if name not in _ACTIVATIONS:
        raise ModelError(
            f"the model's activation is {name!r}; Headrace runs {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]
