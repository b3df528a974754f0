from typing import Any

from headrace.models.architecture import (
    Architecture,
    LayerSource,
    MatrixSource,
    NormSource,
    activation_named,
)


def describe(config: Any) -> Architecture:
    width, hidden = config.n_embd, config.n_inner or 4 * config.n_embd
    head_dim = width // config.n_head

    def layer(index: int) -> LayerSource:
        name = f"transformer.h.{index}"

        def matrix(module: str, inputs: int, outputs: int) -> MatrixSource:
            return MatrixSource({f"{name}.{module}": outputs}, inputs, bias=True, transposed=True)

        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        return LayerSource(
            attention_norm=NormSource(f"{name}.ln_1", width),
            qkv=matrix("attn.c_attn", width, 3 * width),
            attention_out=matrix("attn.c_proj", width, width),
            attention_scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1),
            mlp_norm=NormSource(f"{name}.ln_2", width),
            mlp_in=matrix("mlp.c_fc", width, hidden),
            mlp_out=matrix("mlp.c_proj", hidden, width),
        )

    return Architecture(
        vocab_size=config.vocab_size,
        kv_heads=config.n_head,
        head_dim=head_dim,
        activation=activation_named(config.activation_function),
        gated_mlp=False,
        norm_eps=config.layer_norm_epsilon,
        layer_norm=True,
        renamed_prefixes={"": "transformer."},
        unused=r"\.attn\.(masked_)?bias$",
        embedding=MatrixSource({"transformer.wte": config.vocab_size}, width),
        position_embedding=MatrixSource({"transformer.wpe": config.n_positions}, width),
        layers=[layer(index) for index in range(config.n_layer)],
        final_norm=NormSource("transformer.ln_f", width),
        head=MatrixSource({"lm_head": config.vocab_size}, width),
        tied=config.tie_word_embeddings,
    )
