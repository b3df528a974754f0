from typing import Any

from headrace.models.architecture import Architecture, LayerSource, MatrixSource, activation_named
from headrace.models.rope import rope_frequencies


def describe(config: Any) -> Architecture:
    width, hidden = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim

    def layer(name: str) -> LayerSource:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys}
        qkv[f"{attention}.v_proj"] = keys
        gate_and_up = {f"{mlp}.gate_proj": hidden, f"{mlp}.up_proj": hidden}
        return LayerSource(
            attention_norm=f"{name}.input_layernorm",
            qkv=MatrixSource(qkv, width, config.attention_bias),
            attention_out=MatrixSource(
                {f"{attention}.o_proj": width}, queries, config.attention_bias
            ),
            attention_scale=config.head_dim**-0.5,
            mlp_norm=f"{name}.post_attention_layernorm",
            mlp_in=MatrixSource(gate_and_up, width, config.mlp_bias),
            mlp_out=MatrixSource({f"{mlp}.down_proj": width}, hidden, config.mlp_bias),
        )

    return Architecture(
        vocab_size=config.vocab_size,
        width=width,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        max_positions=config.max_position_embeddings,
        activation=activation_named(config.hidden_act),
        gated_mlp=True,
        norm_eps=config.rms_norm_eps,
        layer_norm=False,
        rope_frequencies=rope_frequencies(config.rope_parameters, config.head_dim),
        prefix="model.",
        embedding="model.embed_tokens",
        position_embedding=None,
        layers=[layer(f"model.layers.{index}") for index in range(config.num_hidden_layers)],
        final_norm="model.norm",
        head=None if config.tie_word_embeddings else "lm_head",
    )
