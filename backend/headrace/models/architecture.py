"""What a family tells the decoder: its shape, and where its weights are in a checkpoint."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace.errors import ModelError, NotTunedError, brief
from headrace.models.rope import Rope
from headrace.models.shape import Lengths, ModelShape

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
    # Stored as each KV head's queries, key and value in turn.
    by_kv_head: bool = False
    # In an export, and so perhaps quantized.
    fused: bool = False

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
    rope: Rope | None = None
    # The newest tokens that a query sees, itself included; 0 is all.
    window: int = 0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    kv_heads: int
    head_dim: int
    activation: "Activation"
    gated_mlp: bool
    embedding_scale: float = 1.0
    norm_eps: float
    # LayerNorm with a bias, rather than RMSNorm.
    layer_norm: bool = False
    # Added to every norm's weight.
    norm_offset: float = 0.0

    # Other starts that stored names may have, each with what it is here.
    renamed_prefixes: dict[str, str] = field(default_factory=dict)
    # Matches the stored tensors that are known to be of no use.
    unused: str = "(?!)"
    embedding: MatrixSource
    position_embedding: MatrixSource | None = None
    layers: list[LayerSource]
    final_norm: NormSource
    # None once the checkpoint has shown that it is the embedding.
    head: MatrixSource | None
    tied: bool

    @property
    def shape(self) -> ModelShape:
        ropes = [layer.rope for layer in self.layers if layer.rope]
        ntks = {rope.ntk for rope in ropes if rope.ntk}
        if len(ntks) > 1:
            raise ModelError("the model's layers differ in their dynamic NTK; give them one factor")
        obstacle = "has dynamic NTK" if ntks else None
        lengths = max((rope.lengths for rope in ropes), default=Lengths(0, 0))
        if learned := self.position_embedding:
            obstacle, lengths = "has learned positions", Lengths(learned.outputs, learned.outputs)
        sources = [source for layer in self.layers for source in sources_of(layer).values()]
        return ModelShape(
            vocab_size=self.vocab_size,
            heads=self.layers[0].attention_out.inputs // self.head_dim,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            windows=tuple(layer.window for layer in self.layers),
            token_work=sum(s.inputs * s.outputs for s in sources if isinstance(s, MatrixSource)),
            lengths=lengths,
            ntk=next(iter(ntks), None),
            obstacle_to_rolling=obstacle,
        )


def sources_of(owner: Architecture | LayerSource) -> dict[str, Source]:
    """Its own weights by field name, without those of its layers."""
    return {name: value for name, value in vars(owner).items() if isinstance(value, Source)}


def activation_named(name: str) -> "Activation":
    if name not in _ACTIVATIONS:
        raise NotTunedError(f"its activation is {brief(name)}")
    return _ACTIVATIONS[name]
