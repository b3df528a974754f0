from dataclasses import replace
from typing import Any

from headrace.errors import NotTunedError
from headrace.models.architecture import Architecture, LayerSource, NormSource
from headrace.models.families import llama, qwen3

_NOT_TUNED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def describe(config: Any) -> Architecture:
    for name in _NOT_TUNED:
        if getattr(config, name, None):
            raise NotTunedError(f"it sets {name}")
    width = config.hidden_size

    def layer(index: int, kind: str) -> LayerSource:
        name = f"model.layers.{index}"
        return replace(
            qwen3.layer(config, index, config.rope_parameters[kind]),
            attention_out_norm=NormSource(f"{name}.post_attention_layernorm", width),
            mlp_norm=NormSource(f"{name}.pre_feedforward_layernorm", width),
            mlp_out_norm=NormSource(f"{name}.post_feedforward_layernorm", width),
            attention_scale=config.query_pre_attn_scalar**-0.5,
        )

    layers = [layer(index, kind) for index, kind in enumerate(config.layer_types)]
    model = llama.around(config, layers, config.hidden_activation)
    return replace(model, embedding_scale=width**0.5, norm_offset=1.0)


def describe_text_part(config: Any) -> Architecture:
    """From 4B up, Gemma 3 is published with a vision tower, which text does not need."""
    return replace(
        describe(config.text_config),
        renamed_prefixes={"language_model.": "", "model.language_model.": "model."},
        unused=r"vision_tower\.|multi_modal_projector\.",
    )
