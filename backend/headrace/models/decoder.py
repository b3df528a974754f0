"""The transformer: an input block, layers of two blocks each, and a head block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from headrace.errors import ModelError
from headrace.models.blocks import Block, Embedding, LmHead
from headrace.models.blocks.block import Context
from headrace.models.rope import Rope
from headrace.models.shape import Lengths, ModelShape
from headrace.ops.interface import KvCache, Ops, Packed, Rows
from headrace.weights.spec import Norm, WeightMap, Weights


def rotation_of(ops: Ops, max_model_len: int, rope: Rope) -> Rows:
    stretch = "stretch" if rope.ntk else None
    return ops.rotation(rope.frequencies_for(max_model_len), rope.amplitude, stretch)


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Each block reads the residual through a norm, and its result is added, perhaps normed too."""

    attention_norm: Norm
    attention: Block
    attention_out_norm: Norm | None = None
    mlp_norm: Norm
    mlp: Block
    mlp_out_norm: Norm | None = None

    @property
    def weights(self) -> Weights:
        norms = {
            "attention_norm": self.attention_norm,
            "attention_out_norm": self.attention_out_norm,
            "mlp_norm": self.mlp_norm,
            "mlp_out_norm": self.mlp_out_norm,
        }
        given = {name: norm for name, norm in norms.items() if norm}
        return self.attention.weights | self.mlp.weights | given

    def forward(
        self, ops: Ops, residual: Rows, update: Rows | None, context: Context
    ) -> tuple[Rows, Rows]:
        """Takes and gives the residual, and an update that the next norm adds to it."""
        own = context.weights

        def normed(x: Rows, norm: str) -> Rows:
            return ops.add_norm(None, x, own[norm]) if norm in own else x

        x = ops.add_norm(update, residual, own["attention_norm"])
        update = normed(self.attention.forward(ops, x, context), "attention_out_norm")
        residual = context.select(residual)
        x = ops.add_norm(update, residual, own["mlp_norm"])
        return residual, normed(self.mlp.forward(ops, x, context), "mlp_out_norm")


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """What a family describes. It holds no tensor."""

    embedding: Embedding
    layers: list[Layer]
    final_norm: Norm
    head: LmHead
    # As in a WeightMap.
    renames: dict[str, str] = field(default_factory=dict)
    unused: str = "(?!)"

    def forward(
        self,
        ops: Ops,
        weights: Sequence[Mapping[str, Packed]],
        caches: Sequence[KvCache],
        max_model_len: int,
    ) -> Rows:
        """The head's output for the batch's outputs. `weights` follow the weight map's parts."""
        rotation = cache(partial(rotation_of, ops, max_model_len))
        outer, unused_caches = Context(weights[0], None, rotation, lambda x: x), iter(caches)
        residual, update = self.embedding.forward(ops, None, outer), None
        for layer, own in zip(self.layers, weights[1:], strict=True):
            kv_cache = next(unused_caches) if layer.attention.cache else None
            select = ops.select_outputs if layer is self.layers[-1] else outer.select
            residual, update = layer.forward(
                ops, residual, update, Context(own, kv_cache, rotation, select)
            )
        x = ops.add_norm(update, residual, outer.weights["final_norm"])
        return self.head.forward(ops, x, outer)

    @property
    def weight_map(self) -> WeightMap:
        outer = self.embedding.weights | self.head.weights | {"final_norm": self.final_norm}
        return WeightMap(
            [outer, *(each.weights for each in self.layers)], self.renames, self.unused
        )

    @property
    def shape(self) -> ModelShape:
        blocks = [block for layer in self.layers for block in (layer.attention, layer.mlp)]
        ropes = [block.rope for block in blocks if block.rope]
        ntks = {rope.ntk for rope in ropes if rope.ntk}
        if len(ntks) > 1:
            raise ModelError("the model's layers differ in their dynamic NTK; give them one factor")
        obstacle = "has dynamic NTK" if ntks else None
        lengths = max((rope.lengths for rope in ropes), default=Lengths(0, 0))
        if learned := self.embedding.positions:
            obstacle, lengths = "has learned positions", Lengths(learned[1], learned[1])
        return ModelShape(
            vocab_size=self.embedding.vocab_size,
            caches=tuple(block.cache for block in blocks if block.cache),
            key_work=tuple(block.key_work for block in blocks if block.cache),
            token_work=sum(block.token_work for block in blocks),
            lengths=lengths,
            ntk=next(iter(ntks), None),
            obstacle_to_rolling=obstacle,
        )
