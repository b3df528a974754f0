from dataclasses import dataclass

from headrace.errors import ModelError
from headrace.models.blocks.block import Block, Context
from headrace.models.blocks.mlp import Mlp
from headrace.ops.interface import Ops, Routing, Rows
from headrace.weights.spec import ExpertMatrices, Matrix, Weights


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """A mixture of experts, in the place of an MLP. Ranks share each expert's columns."""

    # Gated, and with no bias. In its modules' names, `{}` stands for the expert's number.
    expert: Mlp
    count: int
    # The two tensors of a checkpoint that instead has all experts stacked.
    stacked: tuple[str, str]
    router_module: str
    routing: Routing
    # One more that every token goes through, and the module that says how much it counts.
    shared: Mlp | None = None
    shared_gate_module: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.routing.top_k <= self.count:
            wanted = f"it must be from 1 to the number of experts, {self.count}"
            raise ModelError(
                f"num_experts_per_tok is {self.routing.top_k} in config.json; {wanted}"
            )

    @property
    def weights(self) -> Weights:
        (up, down), width = self.expert.matrices, self.expert.width
        # An error in a gate picks another expert, so gates are never quantized.
        weights: Weights = {
            "router": Matrix({self.router_module: self.count}, width, least_bits=16),
            "experts_in": ExpertMatrices(up, self.count, self.stacked[0]),
            "experts_out": ExpertMatrices(down, self.count, self.stacked[1]),
        }
        if self.shared_gate_module:
            weights["shared_gate"] = Matrix({self.shared_gate_module: 1}, width, least_bits=16)
        return weights | (self.shared.weights if self.shared else {})

    @property
    def token_work(self) -> int:
        return super().token_work + self.routing.top_k * self.expert.token_work

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        weights = context.weights
        logits = ops.linear(x, weights["router"])
        up, down = weights["experts_in"], weights["experts_out"]
        mixed = ops.mix_experts(x, logits, up, down, self.routing, self.expert.activation)
        if self.shared:
            gate = ops.linear(x, weights["shared_gate"]) if self.shared_gate_module else None
            ops.add_gated(mixed, self.shared.forward(ops, x, context), gate)
        return mixed
