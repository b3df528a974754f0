"""DeepSeek V3, R1 and V3.1, and Moonlight."""

from dataclasses import replace
from typing import Any

from headrace.errors import ModelError, brief
from headrace.models.blocks import Block, Experts, LatentAttention
from headrace.models.configuration import counted
from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.models.rope import read_rope, yarn_gain
from headrace.ops.interface import Routing


def describe(config: Any) -> Decoder:
    if (scoring := getattr(config, "scoring_func", "sigmoid")) != "sigmoid":
        raise ModelError(f"scoring_func is {brief(scoring)} in config.json; it must be 'sigmoid'")
    model, depth = llama.compose(config, attention, mlp), config.num_hidden_layers
    # Layers that predict further tokens are numbered on from the model's own.
    extra = range(depth, depth + (getattr(config, "num_nextn_predict_layers", 0) or 0))
    unused = [model.unused, *(rf"^model\.layers\.{index}\." for index in extra)]
    return replace(model, unused="|".join(unused))


def attention(config: Any, index: int) -> LatentAttention:
    settings, rotated = config.rope_parameters, config.qk_rope_head_dim
    strength = settings["rope_type"] != "default" and settings.get("mscale_all_dim")
    gain = yarn_gain(settings["factor"], strength) if strength else 1.0
    return LatentAttention(
        module=f"model.layers.{index}.self_attn",
        width=config.hidden_size,
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_dim=counted(config, "kv_lora_rank"),
        rope_dim=rotated,
        key_dim=config.qk_nope_head_dim,
        value_dim=counted(config, "v_head_dim"),
        bias=config.attention_bias,
        rope=read_rope(settings, rotated, config.max_position_embeddings),
        pairs_neighbours=bool(config.rope_interleave),
        scale=gain**2 * (config.qk_nope_head_dim + rotated) ** -0.5,
    )


def mlp(config: Any, index: int) -> Block:
    if index < counted(config, "first_k_dense_replace", 0):
        return llama.mlp(config, index)
    name, hidden = f"model.layers.{index}.mlp", config.moe_intermediate_size
    shared = llama.mlp(config, index, "mlp.shared_experts", hidden=hidden * config.n_shared_experts)
    return Experts(
        expert=llama.mlp(config, index, "mlp.experts.{}", hidden=hidden),
        count=config.n_routed_experts,
        stacked=(f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"),
        router_module=f"{name}.gate",
        routing=Routing(
            counted(config, "num_experts_per_tok"),
            bool(config.norm_topk_prob),
            sigmoid=True,
            groups=counted(config, "n_group"),
            top_groups=counted(config, "topk_group"),
            scale=config.routed_scaling_factor,
        ),
        biases_tensor=f"{name}.gate.e_score_correction_bias",
        shared=shared if shared.hidden else None,
    )
