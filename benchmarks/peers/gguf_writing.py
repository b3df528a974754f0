"""Converts a model for llama.cpp."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file
from torch import Tensor

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}


def write_halves(folder: Path, file: Path) -> None:
    """A Llama, a Granite mixture or a Qwen3.5 with plain RoPE, in float16 with no tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)
    if is_hybrid := architecture == gguf.MODEL_ARCH.QWEN35:
        _describe_hybrid(writer, config)
    if architecture == gguf.MODEL_ARCH.GRANITE_MOE:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in sorted(folder.glob("model*.safetensors")):
        tensors = load_file(shard)
        for name, tensor in _hybrid_tensors(tensors) if is_hybrid else tensors.items():
            count = {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2])
            if count and not is_hybrid:
                # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
                tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
            is_small = tensor.ndim == 1 or "router" in name or "conv1d" in name
            tensor = tensor.float() if is_small else tensor.half()
            if "input_linear" not in name:
                writer.add_tensor(names.get_name(name, [".weight", ".bias"]), tensor.numpy())
                continue
            for kind, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                stacked = f"blk.{name.split('.')[2]}.ffn_{kind}_exps.weight"
                writer.add_tensor(stacked, half.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_hybrid(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope, heads = config["rope_parameters"], config["linear_num_value_heads"]
    if heads != config["linear_num_key_heads"]:
        raise ValueError("llama.cpp orders value heads otherwise where they share key heads")
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])


def _hybrid_tensors(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor = -tensor.float().exp()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor.float() + 1
        if ".language_model." in name:
            own = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
            yield own, tensor.squeeze()
