from dataclasses import dataclass

from headrace.errors import ModelError
from headrace.models.blocks.block import Block, Context
from headrace.models.blocks.mlp import Mlp
from headrace.ops.interface import Ops, Routing, Rows
from headrace.weights.spec import ExpertMatrices, Matrix, Vector, Weights


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """A mixture of experts, in the place of an MLP. Ranks share each expert's columns."""

    # It is gated. In its modules' names, `{}` stands for the expert's number.
    expert: Mlp
    count: int
    # The two tensors of a checkpoint that instead has all experts stacked.
    stacked: tuple[str, str]
    router_module: str
    router_bias: bool = False
    routing: Routing
    # The tensors of the routing's vectors.
    biases_tensor: str | None = None
    scales_tensor: str | None = None
    # One more that every token goes through, and the module that says how much it counts.
    shared: Mlp | None = None
    shared_gate_module: str | None = None

    def __post_init__(self) -> None:
        groups, top_groups, top_k = self.routing.groups, self.routing.top_groups, self.routing.top_k
        if not 0 < top_groups <= groups or self.count % groups:
            raise ModelError(
                f"n_group is {groups} and topk_group is {top_groups} in config.json; the first must"
                f" divide the {self.count} experts, and the second must be from 1 to the first"
            )
        most = self.count // groups * top_groups
        if not 0 < top_k <= most:
            wanted = f"it must be from 1 to the number of experts, {most}"
            raise ModelError(f"num_experts_per_tok is {top_k} in config.json; {wanted}")

    @property
    def weights(self) -> Weights:
        (up, down), width = self.expert.matrices, self.expert.width
        # An error in a gate picks another expert, so gates are never quantized.
        weights: Weights = {
            "router": Matrix(
                {self.router_module: self.count}, width, self.router_bias, least_bits=16
            ),
            "experts_in": ExpertMatrices(up, self.count, self.stacked[0]),
            "experts_out": ExpertMatrices(down, self.count, self.stacked[1]),
        }
        for name, tensor in (
            ("router_biases", self.biases_tensor),
            ("router_scales", self.scales_tensor),
        ):
            if tensor:
                weights[name] = Vector(tensor, (self.count,))
        if self.shared_gate_module:
            weights["shared_gate"] = Matrix({self.shared_gate_module: 1}, width, least_bits=16)
        return weights | (self.shared.weights if self.shared else {})

    @property
    def token_work(self) -> int:
        return super().token_work + self.routing.top_k * self.expert.token_work

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        weights, mixed = context.weights, self.mix(ops, x, x, context)
        if self.shared:
            gate = ops.linear(x, weights["shared_gate"]) if self.shared_gate_module else None
            ops.add_gated(mixed, self.shared.forward(ops, x, context), gate)
        return mixed

    def mix(self, ops: Ops, x: Rows, router_input: Rows, context: Context) -> Rows:
        own = context.weights
        logits = ops.linear(router_input, own["router"])
        routing = self.routing._replace(
            biases=own.get("router_biases"), scales=own.get("router_scales")
        )
        up, down = own["experts_in"], own["experts_out"]
        return ops.mix_experts(x, logits, up, down, routing, self.expert.activation)
