"""Per-layer embeddings: each token brings a few numbers for every layer, which gates them in."""

from dataclasses import dataclass

from headrace.models.blocks.block import Block, Context
from headrace.ops.interface import Activation, Ops, Rows
from headrace.weights.spec import Cut, Matrix, Norm, Weights

_HALF = 0.5**0.5


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Block):
    """From the embedded tokens to all layers' inputs, side by side."""

    table_module: str
    projection_module: str
    norm_module: str
    vocab_size: int
    width: int
    layers: int
    size: int
    eps: float

    @property
    def weights(self) -> Weights:
        words, every = (Cut(self.vocab_size),), self.layers * self.size
        table = Matrix({self.table_module: self.vocab_size}, every, output_cuts=words)
        # The model divides the projection by the width's root, which only the norm's epsilon sees.
        norm = Norm(self.norm_module, self.size, self.eps * self.width, scale=_HALF)
        projection = Matrix({self.projection_module: every}, self.width)
        return {"layer_embedding": table, "layer_projection": projection, "layer_norm": norm}

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        own = context.weights
        inputs = ops.linear(x, own["layer_projection"])
        ops.norm_heads(inputs, [(self.layers, own["layer_norm"])])
        ops.add_gated(inputs, ops.embed(own["layer_embedding"], None, self.size**0.5 * _HALF), None)
        return inputs

    def of_layer(self, ops: Ops, inputs: Rows, layer: int) -> Rows:
        return ops.gather([inputs], (range(layer * self.size, (layer + 1) * self.size),))


@dataclass(frozen=True, kw_only=True)
class InputGate(Block):
    gate_module: str
    out_module: str
    norm: Norm
    size: int
    activation: Activation

    @property
    def weights(self) -> Weights:
        return {
            "input_gate": Matrix({self.gate_module: self.size}, self.norm.width),
            "input_out": Matrix({self.out_module: self.norm.width}, self.size),
            "input_out_norm": self.norm,
        }

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        own, halves = context.weights, (range(self.size), range(self.size, 2 * self.size))
        both = ops.gather([ops.linear(x, own["input_gate"]), context.layer_input()], halves)
        update = ops.linear(ops.activate(both, self.activation, gated=True), own["input_out"])
        return ops.add_norm(None, update, own["input_out_norm"])
