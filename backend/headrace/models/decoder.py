"""The transformer, written once against the ops interface."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.models.architecture import Architecture
from headrace.ops.interface import KvCache, Matrix, Norm, Ops, Rows


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    attention_scale: float
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    embedding: Matrix
    position_embedding: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix

    def forward(self, ops: Ops, caches: Sequence[KvCache]) -> Rows:
        """Logits for the batch's outputs."""
        shape = self.architecture
        rotation = ops.rotation(shape.rope_frequencies) if shape.rope_frequencies else None
        residual = ops.embed(self.embedding, self.position_embedding)
        update = None
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = ops.linear(ops.add_norm(update, residual, layer.attention_norm), layer.qkv)
            ops.rotate_and_store(qkv, rotation, cache)
            attended = ops.attention(qkv, cache, layer.attention_scale)
            if layer is self.layers[-1]:
                # The cache is complete, so only rows that someone will read go further.
                attended, residual = ops.select_outputs(attended), ops.select_outputs(residual)
            update = ops.linear(attended, layer.attention_out)

            hidden = ops.linear(ops.add_norm(update, residual, layer.mlp_norm), layer.mlp_in)
            hidden = ops.activate(hidden, shape.activation, shape.gated_mlp)
            update = ops.linear(hidden, layer.mlp_out)
        return ops.linear(ops.add_norm(update, residual, self.final_norm), self.head)
