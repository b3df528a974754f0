"""A Llama with four multipliers."""

from dataclasses import replace
from functools import partial
from typing import Any

from headrace.models.decoder import Decoder
from headrace.models.families import llama
from headrace.weights.spec import Norm


def describe(config: Any) -> Decoder:
    return compose(config, partial(llama.mlp, bias=config.mlp_bias))


def compose(config: Any, mlp: llama.Builder) -> Decoder:
    """Granite scales what each block adds to the residual. Holding the residual at the inverse of
    that scale is the same, since only norms read it; their epsilon scales with it.
    """
    inverse = 1 / config.residual_multiplier

    def norm(config: Any, module: str) -> Norm:
        return Norm(module, config.hidden_size, config.rms_norm_eps * inverse**2)

    scale = config.attention_multiplier
    attention = partial(llama.attention, bias=config.attention_bias, scale=scale)
    model = llama.compose(config, attention, mlp, norm)
    return replace(
        model,
        embedding=replace(model.embedding, scale=config.embedding_multiplier * inverse),
        final_norm=replace(model.final_norm, scale=1 / config.logits_scaling),
    )
