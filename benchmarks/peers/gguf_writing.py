"""Converts a model for llama.cpp."""

import json
from pathlib import Path

import gguf
from safetensors.torch import load_file

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def write_halves(folder: Path, file: Path) -> None:
    """A Llama or a Granite mixture with plain RoPE, in float16 and with no tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(file, config["model_type"], use_temp_file=True)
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
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in sorted(folder.glob("model*.safetensors")):
        for name, tensor in load_file(shard).items():
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
                tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
            tensor = tensor.half() if tensor.ndim > 1 and "router" not in name else tensor.float()
            if "input_linear" not in name:
                writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
                continue
            for kind, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                stacked = f"blk.{name.split('.')[2]}.ffn_{kind}_exps.weight"
                writer.add_tensor(stacked, half.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
