from typing import Any

from headrace.models.blocks import Attention, Embedding, LmHead, Mlp, activation_named
from headrace.models.decoder import Decoder
from headrace.models.layer import Layer
from headrace.weights.spec import Norm


def describe(config: Any) -> Decoder:
    width, head_dim = config.n_embd, config.n_embd // config.n_head

    def norm(module: str) -> Norm:
        return Norm(module, width, config.layer_norm_epsilon, centered=True)

    def layer(index: int) -> Layer:
        name = f"transformer.h.{index}"
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        attention = Attention(
            width=width,
            heads=config.n_head,
            kv_heads=config.n_head,
            head_dim=head_dim,
            qkv_modules=(f"{name}.attn.c_attn",),
            out_module=f"{name}.attn.c_proj",
            qkv_bias=True,
            out_bias=True,
            transposed=True,
            scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1),
        )
        mlp = Mlp(
            width=width,
            hidden=config.n_inner or 4 * width,
            in_modules=(f"{name}.mlp.c_fc",),
            out_module=f"{name}.mlp.c_proj",
            activation=activation_named(config.activation_function),
            gated=False,
            bias=True,
            transposed=True,
        )
        first, second = norm(f"{name}.ln_1"), norm(f"{name}.ln_2")
        return Layer(attention_norm=first, attention=attention, mlp_norm=second, mlp=mlp)

    size = {"vocab_size": config.vocab_size, "width": width}
    positions = ("transformer.wpe", config.n_positions)
    return Decoder(
        embedding=Embedding(module="transformer.wte", positions=positions, **size),
        layers=[layer(index) for index in range(config.n_layer)],
        final_norm=norm("transformer.ln_f"),
        head=LmHead(module="lm_head", tied=config.tie_word_embeddings, **size),
        renames={"^": "transformer."},
        unused=r"\.attn\.(masked_)?bias$",
    )
