"""InternLM2 and 2.5 are Llamas under other names, with queries, keys and values in one tensor."""

from dataclasses import replace
from typing import Any

from headrace.models.architecture import Architecture, LayerSource, MatrixSource, NormSource
from headrace.models.families import llama


def read_config(raw: dict[str, Any]) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig.from_dict(
        raw | {"model_type": "llama", "attention_bias": raw.get("bias", True)}
    )


def describe(config: Any) -> Architecture:
    width, hidden, vocab_size = config.hidden_size, config.intermediate_size, config.vocab_size

    def layer(index: int) -> LayerSource:
        name = f"model.layers.{index}"
        plain = llama.layer(config, index, config.rope_parameters, config.attention_bias)
        gate_and_up = {f"{name}.feed_forward.w1": hidden, f"{name}.feed_forward.w3": hidden}
        return replace(
            plain,
            attention_norm=NormSource(f"{name}.attention_norm", width),
            qkv=replace(
                plain.qkv, modules={f"{name}.attention.wqkv": plain.qkv.outputs}, by_kv_head=True
            ),
            attention_out=replace(plain.attention_out, modules={f"{name}.attention.wo": width}),
            mlp_norm=NormSource(f"{name}.ffn_norm", width),
            mlp_in=MatrixSource(gate_and_up, width),
            mlp_out=MatrixSource({f"{name}.feed_forward.w2": width}, hidden),
        )

    layers = [layer(index) for index in range(config.num_hidden_layers)]
    return replace(
        llama.around(config, layers, config.hidden_act),
        embedding=MatrixSource({"model.tok_embeddings": vocab_size}, width),
        head=MatrixSource({"output": vocab_size}, width),
    )
