from typing import Any

from headrace.errors import NotTunedError, brief
from headrace.models.architecture import (
    Architecture,
    LayerSource,
    MatrixSource,
    NormSource,
    activation_named,
)
from headrace.models.rope import read_rope


def describe(config: Any) -> Architecture:
    layers = [
        layer(config, index, config.rope_parameters, config.attention_bias, config.mlp_bias)
        for index in range(config.num_hidden_layers)
    ]
    return around(config, layers, config.hidden_act)


def head_dim_of(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def window_of(config: Any, layer_type: str) -> int:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise NotTunedError(f"it has a layer of type {brief(layer_type)}")
    return int(config.sliding_window) if layer_type == "sliding_attention" else 0


def layer(
    config: Any, index: int, rope: Any, attention_bias: bool = False, mlp_bias: bool = False
) -> LayerSource:
    """A layer with Llama's names, which many families share."""
    name, width, hidden = f"model.layers.{index}", config.hidden_size, config.intermediate_size
    head_dim = head_dim_of(config)
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    sizes = {"q": queries, "k": keys, "v": keys}
    qkv = {f"{name}.self_attn.{part}_proj": size for part, size in sizes.items()}
    gate_and_up = {f"{name}.mlp.gate_proj": hidden, f"{name}.mlp.up_proj": hidden}
    return LayerSource(
        attention_norm=NormSource(f"{name}.input_layernorm", width),
        qkv=MatrixSource(qkv, width, attention_bias),
        attention_out=MatrixSource({f"{name}.self_attn.o_proj": width}, queries, attention_bias),
        mlp_norm=NormSource(f"{name}.post_attention_layernorm", width),
        mlp_in=MatrixSource(gate_and_up, width, mlp_bias),
        mlp_out=MatrixSource({f"{name}.mlp.down_proj": width}, hidden, mlp_bias),
        attention_scale=head_dim**-0.5,
        rope=read_rope(rope, head_dim, config.max_position_embeddings),
    )


def around(config: Any, layers: list[LayerSource], activation: str) -> Architecture:
    """The rest of a model with Llama's names."""
    if not getattr(config, "is_causal", True):
        raise NotTunedError("it is not causal")
    width, vocab_size = config.hidden_size, config.vocab_size
    return Architecture(
        vocab_size=vocab_size,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim_of(config),
        activation=activation_named(activation),
        gated_mlp=True,
        norm_eps=config.rms_norm_eps,
        # A checkpoint of the model without its head leaves this off the names.
        renamed_prefixes={"": "model."},
        unused=r"\.inv_freq$",
        embedding=MatrixSource({"model.embed_tokens": vocab_size}, width),
        layers=layers,
        final_norm=NormSource("model.norm", width),
        head=MatrixSource({"lm_head": vocab_size}, width),
        tied=config.tie_word_embeddings,
    )
