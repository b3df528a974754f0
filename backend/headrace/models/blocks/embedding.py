from dataclasses import dataclass

from headrace.models.blocks.block import Block, Context
from headrace.ops.interface import Ops, Rows
from headrace.weights.spec import Cut, Matrix, Weights


@dataclass(frozen=True, kw_only=True)
class Embedding(Block):
    """The input block. It reads the batch's tokens, and no rows."""

    module: str
    vocab_size: int
    width: int
    scale: float = 1.0
    # For learned positions: their module, and how many there are.
    positions: tuple[str, int] | None = None

    @property
    def weights(self) -> Weights:
        words = (Cut(self.vocab_size),)
        weights: Weights = {
            "embedding": Matrix({self.module: self.vocab_size}, self.width, output_cuts=words)
        }
        if self.positions:
            weights["position_embedding"] = Matrix(
                dict([self.positions]), self.width, least_bits=16
            )
        return weights

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        weights = context.weights
        return ops.embed(weights["embedding"], weights.get("position_embedding"), self.scale)
