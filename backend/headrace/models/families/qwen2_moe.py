from dataclasses import replace
from functools import partial
from typing import Any

from headrace.models.blocks import Block, Experts
from headrace.models.decoder import Decoder
from headrace.models.families import llama, qwen2
from headrace.ops.interface import Routing


def describe(config: Any) -> Decoder:
    return llama.compose(config, partial(qwen2.attention, bias=config.qkv_bias), mlp)


def experts_or_mlp(config: Any, index: int) -> Block:
    is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    if index in config.mlp_only_layers or not is_sparse:
        return llama.mlp(config, index)
    return experts(config, index, config.norm_topk_prob)


def experts(config: Any, index: int, renormalizes: bool) -> Experts:
    name = f"model.layers.{index}.mlp"
    return Experts(
        expert=llama.mlp(config, index, "mlp.experts.{}", hidden=config.moe_intermediate_size),
        count=config.num_experts,
        stacked=(f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"),
        router_module=f"{name}.gate",
        routing=Routing(config.num_experts_per_tok, renormalizes),
    )


def mlp(config: Any, index: int) -> Block:
    return with_shared_expert(config, index, experts_or_mlp(config, index))


def with_shared_expert(config: Any, index: int, block: Block) -> Block:
    hidden = config.shared_expert_intermediate_size
    if not isinstance(block, Experts) or not hidden:
        return block
    shared = llama.mlp(config, index, "mlp.shared_expert", hidden=hidden)
    gate = f"model.layers.{index}.mlp.shared_expert_gate"
    return replace(block, shared=shared, shared_gate_module=gate)
