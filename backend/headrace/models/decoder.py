"""The transformer, written once against the ops interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.models.architecture import Architecture
from headrace.models.shape import Pool
from headrace.ops.interface import Backend, Batch, KvCache, Matrix, Norm, Ops, Rows


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    attention_out: Matrix
    attention_out_norm: Norm | None = None
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix
    mlp_out_norm: Norm | None = None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    architecture: Architecture
    embedding: Matrix
    position_embedding: Matrix | None = None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix

    def compile(
        self, backend: Backend, pools: Sequence[Pool], max_tokens: int, max_outputs: int
    ) -> Callable[[Batch], Tensor]:
        caches = self.caches(backend, pools)
        return backend.compile(lambda ops: self.forward(ops, caches), max_tokens, max_outputs)

    def caches(self, backend: Backend, pools: Sequence[Pool]) -> list[KvCache]:
        shape = self.architecture
        return [backend.kv_cache(*pool, shape.kv_heads, shape.head_dim) for pool in pools]

    def forward(self, ops: Ops, caches: Sequence[KvCache]) -> Rows:
        """Logits for the batch's outputs."""

        def normed(x: Rows, norm: Norm | None) -> Rows:
            return x if norm is None else ops.add_norm(None, x, norm)

        shape = self.architecture
        ropes = {settings.rope for settings in shape.layers if settings.rope}
        rotations = {rope: ops.rotation(rope.frequencies, bool(rope.ntk)) for rope in ropes}
        residual = ops.embed(self.embedding, self.position_embedding, shape.embedding_scale)
        update = None
        for layer, settings, cache in zip(self.layers, shape.layers, caches, strict=True):
            qkv = ops.linear(ops.add_norm(update, residual, layer.attention_norm), layer.qkv)
            if layer.query_norm is not None:
                ops.norm_heads(qkv, layer.query_norm, layer.key_norm, cache)
            rotation, scale = None, settings.attention_scale
            if settings.rope:
                rotation, scale = rotations[settings.rope], scale * settings.rope.score_scale
            ops.rotate_and_store(qkv, rotation, cache)
            attended = ops.attention(qkv, rotation, cache, scale)
            if layer is self.layers[-1]:
                # The cache is complete, so only rows that someone will read go further.
                attended, residual = ops.select_outputs(attended), ops.select_outputs(residual)
            update = normed(ops.linear(attended, layer.attention_out), layer.attention_out_norm)

            hidden = ops.linear(ops.add_norm(update, residual, layer.mlp_norm), layer.mlp_in)
            hidden = ops.activate(hidden, shape.activation, shape.gated_mlp)
            update = normed(ops.linear(hidden, layer.mlp_out), layer.mlp_out_norm)
        return ops.linear(ops.add_norm(update, residual, self.final_norm), self.head)
