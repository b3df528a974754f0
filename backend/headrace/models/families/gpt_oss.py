from typing import Any

from headrace.errors import NotTunedError
from headrace.models.blocks import Attention, Experts
from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.ops.interface import CLAMP, CLAMPED_SLOPE, Routing


def describe(config: Any) -> Decoder:
    if (config.swiglu_limit, config.swiglu_alpha) != (CLAMP, CLAMPED_SLOPE):
        raise NotTunedError(f"its swiglu_limit and swiglu_alpha are not {CLAMP}, {CLAMPED_SLOPE}")
    return llama.compose(config, attention, experts)


def attention(config: Any, index: int) -> Attention:
    sinks, window = f"model.layers.{index}.self_attn.sinks", llama.window_of(config, index)
    return llama.attention(config, index, config.attention_bias, sink_tensor=sinks, window=window)


def experts(config: Any, index: int) -> Experts:
    name = f"model.layers.{index}.mlp"
    expert = llama.mlp(
        config,
        index,
        "mlp.experts.{}",
        in_modules=(f"{name}.experts.{{}}.gate_up_proj",),
        activation="clamped_silu",
        bias=True,
        transposed=True,
        interleaved=True,
    )
    return Experts(
        expert=expert,
        count=config.num_local_experts,
        stacked=(f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"),
        router_module=f"{name}.router",
        router_bias=True,
        routing=Routing(config.num_experts_per_tok, renormalizes=True),
    )
