from dataclasses import replace
from typing import Any

from headrace.errors import ModelError
from headrace.models.architecture import Architecture, LayerSource, NormSource
from headrace.models.families import llama

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def describe(config: Any) -> Architecture:
    for name in _UNSUPPORTED:
        if getattr(config, name, None):
            raise ModelError(f"the model sets {name}, which Headrace does not run")
    width = config.hidden_size

    def layer(index: int, kind: str) -> LayerSource:
        name = f"model.layers.{index}"
        return replace(
            llama.layer(config, index, config.rope_parameters[kind], config.attention_bias),
            query_norm=NormSource(f"{name}.self_attn.q_norm", config.head_dim),
            key_norm=NormSource(f"{name}.self_attn.k_norm", config.head_dim),
            attention_out_norm=NormSource(f"{name}.post_attention_layernorm", width),
            mlp_norm=NormSource(f"{name}.pre_feedforward_layernorm", width),
            mlp_out_norm=NormSource(f"{name}.post_feedforward_layernorm", width),
            attention_scale=config.query_pre_attn_scalar**-0.5,
            window=config.sliding_window if kind == "sliding_attention" else 0,
        )

    layers = [layer(index, kind) for index, kind in enumerate(config.layer_types)]
    model = llama.around(config, layers, config.hidden_activation)
    return replace(model, embedding_scale=width**0.5, norm_offset=1.0)
