from dataclasses import dataclass

from headrace.cache_spec import CacheSpec
from headrace.models.blocks.block import Block, Context
from headrace.models.rope import Rope
from headrace.ops.interface import Ops, Rows
from headrace.weights.spec import Cut, Matrix, Norm, Weights


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    """Causal attention with grouped queries, over the paged cache."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    # One module each for queries, keys and values, or one for all three.
    qkv_modules: tuple[str, ...]
    out_module: str
    qkv_bias: bool = False
    out_bias: bool = False
    # Stored as [inputs, outputs].
    transposed: bool = False
    # Stored as each KV head's queries, key and value in turn.
    interleaved: bool = False
    # Of each query head, and of each key head.
    head_norms: tuple[Norm, Norm] | None = None
    # Of the scores. None is the usual one, by the head's size.
    scale: float | None = None
    rope: Rope | None = None
    # The newest tokens that a query sees, itself included; 0 is all.
    window: int = 0

    @property
    def weights(self) -> Weights:
        queries = Cut(self.heads * self.head_dim, self.head_dim)
        keys = Cut(self.kv_heads * self.head_dim, self.head_dim, repeats=True)
        sizes = [queries.size, keys.size, keys.size]
        sizes = sizes if len(self.qkv_modules) == 3 else [sum(sizes)]
        return {
            "qkv": Matrix(
                dict(zip(self.qkv_modules, sizes, strict=True)),
                self.width,
                self.qkv_bias,
                output_cuts=(queries, keys, keys),
                transposed=self.transposed,
                interleaved=self.kv_heads * self.interleaved,
            ),
            **dict(zip(("query_norm", "key_norm"), self.head_norms or (), strict=False)),
            "attention_out": Matrix(
                {self.out_module: self.width},
                queries.size,
                self.out_bias,
                input_cut=queries,
                transposed=self.transposed,
            ),
        }

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_dim, self.window)

    @property
    def key_work(self) -> int:
        return 2 * self.heads * self.head_dim

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        weights, cache = context.weights, context.cache
        qkv = ops.linear(x, weights["qkv"])
        if self.head_norms:
            ops.norm_heads(qkv, weights["query_norm"], weights["key_norm"], cache)
        rotation = context.rotation(self.rope) if self.rope else None
        ops.rotate_and_store(qkv, rotation, cache)
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        attended = ops.attention(qkv, rotation, cache, scale)
        return ops.linear(context.select(attended), weights["attention_out"])
