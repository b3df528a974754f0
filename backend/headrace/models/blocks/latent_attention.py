from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from headrace.cache_spec import CacheSpec
from headrace.models.blocks.block import Block, Context, side_by_side
from headrace.models.rope import Rope
from headrace.ops.interface import Ops, Rows, Runs
from headrace.weights.spec import Cut, Matrix, Norm, Weights

_EPS = 1e-6  # of its two norms, whatever the configuration says


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    """Multi-head latent attention. Keys and values are never expanded from the latent.

    Instead each head's query goes through the transpose of its key's matrix, and its result through
    its value's. All heads then attend to one cached row: the rotated key, and the latent.
    """

    # The parent of its modules.
    module: str
    width: int
    heads: int
    # None if queries come straight from the input.
    query_rank: int | None
    latent_dim: int
    # The parts of a key that are rotated and that are not.
    rope_dim: int
    key_dim: int
    value_dim: int
    bias: bool
    rope: Rope
    # Whether neighbours form the rotated pairs, rather than the two halves.
    pairs_neighbours: bool
    scale: float

    @property
    def weights(self) -> Weights:
        name, rank = self.module, self.query_rank
        queries, expanded, results = (
            Cut(self.heads * dim, dim)
            for dim in (self.key_dim + self.rope_dim, self.key_dim + self.value_dim, self.value_dim)
        )
        weights: Weights = {
            "query": Matrix(
                {f"{name}.q_b_proj" if rank else f"{name}.q_proj": queries.size},
                rank or self.width,
                output_cuts=(queries,),
            ),
            "latent": Matrix(
                {f"{name}.kv_a_proj_with_mqa": self.cache.head_dim}, self.width, self.bias
            ),
            "latent_norm": Norm(f"{name}.kv_a_layernorm", self.latent_dim, _EPS),
            "latent_up": Matrix(
                {f"{name}.kv_b_proj": expanded.size},
                self.latent_dim,
                output_cuts=(expanded,),
                least_bits=16,
                by_head=(self.key_dim, self.value_dim),
            ),
            "attention_out": Matrix(
                {f"{name}.o_proj": self.width}, results.size, self.bias, input_cut=results
            ),
        }
        if rank:
            weights["query_down"] = Matrix({f"{name}.q_a_proj": rank}, self.width, self.bias)
            weights["query_norm"] = Norm(f"{name}.q_a_layernorm", rank, _EPS)
        return weights

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(1, self.rope_dim + self.latent_dim, kind="latent")

    @property
    def key_work(self) -> int:
        return 2 * self.heads * self.cache.head_dim

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        own, cache, rotation = context.weights, context.cache, context.rotation(self.rope)
        key_matrices, value_matrices = own["latent_up"]
        sizes = self.key_dim, self.rope_dim, self.latent_dim
        columns = _columns(self.heads // context.ranks, *sizes, self.pairs_neighbours)
        compressed = ops.linear(x, own["latent"])
        latent = ops.gather([compressed], (range(self.latent_dim),))
        latent = ops.add_norm(None, latent, own["latent_norm"])
        if self.query_rank:
            x = ops.add_norm(None, ops.linear(x, own["query_down"]), own["query_norm"])
        queries = ops.linear(x, own["query"])
        absorbed = ops.linear_by_head(ops.gather([queries], columns.unrotated), key_matrices)
        rows = ops.gather([queries, absorbed, compressed, latent], columns.queries_and_key)
        ops.rotate_and_store(rows, rotation, cache)
        attended = context.select(ops.attention(rows, rotation, cache, self.scale))
        results = ops.linear_by_head(ops.gather([attended], columns.latents), value_matrices)
        return ops.linear(results, own["attention_out"])


class _Columns(NamedTuple):
    unrotated: Runs
    queries_and_key: Runs
    latents: Runs


@cache
def _columns(heads: int, key: int, rope: int, latent: int, pairs_neighbours: bool) -> _Columns:
    def head(rotated: int, rest: int) -> Runs:
        step = 1 + pairs_neighbours
        pairs = (range(rotated + half, rotated + rope, step) for half in range(step))
        return *pairs, range(rest, rest + latent)

    absorbed, compressed = heads * (key + rope), heads * (key + rope + latent)
    rows = [head(at * (key + rope) + key, absorbed + at * latent) for at in range(heads)]
    rows.append(head(compressed + latent, compressed + latent + rope))
    return _Columns(
        side_by_side(heads, key + rope, range(key)),
        tuple(run for row in rows for run in row),
        side_by_side(heads, rope + latent, range(rope, rope + latent)),
    )
