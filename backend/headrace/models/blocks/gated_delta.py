from dataclasses import dataclass

from headrace.cache_spec import StateSpec
from headrace.models.blocks.block import Block, Context
from headrace.ops.interface import DeltaWeights, Ops, Rows
from headrace.weights.spec import Cut, Matrix, Norm, Vector, Weights


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Block):
    """Gated DeltaNet, in the place of attention. Its state does not grow with the sequence."""

    # The parent of its modules.
    module: str
    width: int
    state: StateSpec
    eps: float
    # Stored as two matrices, each with one key head's sections after another's.
    interleaved: bool = False

    @property
    def weights(self) -> Weights:
        state, name = self.state, self.module
        sharers = state.value_heads // state.key_heads
        keys = Cut(state.key_heads * state.key_dim, state.key_dim)
        values = Cut(state.value_heads * state.value_dim, sharers * state.value_dim)
        heads, channels = Cut(state.value_heads, sharers), 2 * keys.size + values.size
        wide, narrow = {"qkv": channels, "z": values.size}, {"b": heads.size, "a": heads.size}

        def projection(parts: dict[str, int], cuts: tuple[Cut, ...], least_bits: int) -> Matrix:
            parts = {"".join(parts): sum(parts.values())} if self.interleaved else parts
            return Matrix(
                {f"{name}.in_proj_{part}": size for part, size in parts.items()},
                self.width,
                output_cuts=cuts,
                least_bits=least_bits,
                interleaved=state.key_heads * self.interleaved,
            )

        filters = (channels, 1, state.taps)
        return {
            "delta_in": projection(wide, (keys, keys, values, values), 4),
            # An error in a decay adds up over the sequence.
            "delta_gates": projection(narrow, (heads, heads), 8),
            "convolution": Vector(f"{name}.conv1d.weight", filters, (keys, keys, values)),
            "log_rates": Vector(f"{name}.A_log", (heads.size,), (heads,)),
            "rate_biases": Vector(f"{name}.dt_bias", (heads.size,), (heads,)),
            "delta_norm": Norm(f"{name}.norm", state.value_dim, self.eps),
            "delta_out": Matrix({f"{name}.out_proj": self.width}, values.size, input_cut=values),
        }

    @property
    def cache(self) -> StateSpec:
        return self.state

    @property
    def token_work(self) -> int:
        state = self.state
        return super().token_work + 3 * state.value_heads * state.key_dim * state.value_dim

    def forward(self, ops: Ops, x: Rows, context: Context) -> Rows:
        own = context.weights
        rows, gates = ops.linear(x, own["delta_in"]), ops.linear(x, own["delta_gates"])
        weights = DeltaWeights(
            own["convolution"], own["log_rates"], own["rate_biases"], own["delta_norm"]
        )
        mixed = ops.gated_delta(rows, gates, weights, context.cache)
        return ops.linear(context.select(mixed), own["delta_out"])
