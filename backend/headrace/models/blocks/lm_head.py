from dataclasses import dataclass

from headrace.models.blocks.block import Block, Context
from headrace.ops.interface import Ops, Rows
from headrace.weights.spec import Cut, Matrix, Weights


@dataclass(frozen=True, kw_only=True)
class LmHead(Block):
    """The head block whose output is logits."""

    module: str
    vocab_size: int
    width: int
    tied: bool
    soft_cap: float | None = None

    @property
    def weights(self) -> Weights:
        head = Matrix(
            {self.module: self.vocab_size},
            self.width,
            output_cuts=(Cut(self.vocab_size),),
            least_bits=8,  # an error here goes straight into the logits
            tied_to="embedding" if self.tied else None,
        )
        return {"head": head}

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        logits = ops.linear(x, context.weights["head"])
        if self.soft_cap:
            ops.soft_cap(logits, self.soft_cap)
        return logits
