"""Tiny random checkpoints of each family give transformers' fp32 logits on the tuned path."""

import json
import logging
import shutil

import pytest
import torch
import transformers

from headrace.errors import InvalidOptionError
from headrace.ops.cpu.backend import instruction_sets
from tests.support import checkpoints
from tests.support.checkpoints import (
    as_internlm2,
    edit_json,
    edit_tensors,
    oracle,
    save_random,
    tiny_gemma3,
    tiny_gpt2,
    tiny_llama,
    tiny_mistral,
    tiny_model,
)
from tests.support.engines import distance, divergence

# Those with VNNI differ from these only in their integer kernels.
FLOAT_KERNELS = [name for name in instruction_sets() if "vnni" not in name]
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
ALL_FULL = {"layer_types": ["full_attention"] * 2}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}


def tiny_qwen2(folder, **config):
    return tiny_model(folder, "qwen2", **config)


def tiny_qwen3(folder, **config):
    return tiny_model(folder, "qwen3", **config)


def tiny_starcoder2(folder, **config):
    return tiny_model(folder, "starcoder2", **config)


# How to write it; and settings that take its feature away, or the tensors that hold the feature.
CASES = {
    "llama": (tiny_llama, {"rms_norm_eps": 0.1}, {"rms_norm_eps": 1e-6}),
    "llama, tied, float16": (
        tiny_llama,
        {"tie_word_embeddings": True, "dtype": torch.float16},
        "model.norm",
    ),
    "llama, biases": (tiny_llama, {"attention_bias": True, "mlp_bias": True}, {"mlp_bias": False}),
    "mistral": (tiny_mistral, {}, {"sliding_window": 38}),
    "mistral, no window": (tiny_mistral, {"sliding_window": None}, {"sliding_window": 100}),
    "qwen2": (tiny_qwen2, {"dtype": torch.float32}, "k_proj.bias"),
    "qwen2, window": (tiny_qwen2, LATE_WINDOW, ALL_FULL),
    "qwen3": (tiny_qwen3, {}, "k_norm"),
    "qwen3, window": (tiny_qwen3, LATE_WINDOW, ALL_FULL),
    "gemma3": (tiny_gemma3, {}, {"sliding_window": 22}),
    "gemma3, scale": (tiny_gemma3, {"query_pre_attn_scalar": 9}, {"query_pre_attn_scalar": 24}),
    "gemma3, two ropes": (tiny_gemma3, {"rope_parameters": GEMMA_ROPES}, {"rope_parameters": None}),
    "mixtral": (checkpoints.tiny_mixtral, {"sliding_window": 30}, {"num_experts_per_tok": 3}),
    "qwen2_moe": (checkpoints.tiny_qwen2_moe, {}, {"norm_topk_prob": True}),
    "qwen2_moe, shared": (checkpoints.tiny_qwen2_moe, LATE_WINDOW, "shared_expert_gate"),
    "qwen3_moe": (
        checkpoints.tiny_qwen3_moe,
        {"decoder_sparse_step": 2},
        {"norm_topk_prob": False},
    ),
    "granite": (checkpoints.tiny_granite, {"mlp_bias": True}, {"residual_multiplier": 0.5}),
    "granitemoe": (checkpoints.tiny_granite_moe, {}, {"logits_scaling": 1.0}),
    "phi3": (
        lambda *at, **config: tiny_model(*at, "phi3", **config),
        {"sliding_window": 30},
        "qkv",
    ),
    "smollm3": (checkpoints.tiny_smollm3, {}, {"no_rope_layers": [1, 1]}),
    "starcoder2": (tiny_starcoder2, {"tie_word_embeddings": True}, {"use_bias": False}),
    "starcoder2, window": (tiny_starcoder2, {"sliding_window": 30}, {"sliding_window": None}),
    "starcoder2, no biases": (
        tiny_starcoder2,
        {"use_bias": False, "tie_word_embeddings": False, "norm_epsilon": 0.1},
        {"norm_epsilon": 1e-5},
    ),
    "qwen3_5": (checkpoints.tiny_qwen3_5, {}, "A_log"),
    "qwen3_5, two taps": (checkpoints.tiny_qwen3_5, {"linear_conv_kernel_dim": 2}, "conv1d"),
    "qwen3_5_moe": (checkpoints.tiny_qwen3_5_moe, {"attention_bias": True}, "dt_bias"),
    "qwen3_next": (checkpoints.tiny_qwen3_next, {}, {"norm_topk_prob": False}),
    "gemma4": (checkpoints.tiny_gemma4, {"rms_norm_eps": 0.01}, "per_layer_projection_norm"),
    "gemma4, moe": (checkpoints.tiny_gemma4_moe, {}, "layer_scalar"),
    "gemma4, unified": (
        checkpoints.tiny_gemma4_moe,
        {"model_type": "gemma4_unified_text", "enable_moe_block": False},
        {"final_logit_softcapping": None},
    ),
    "gpt_oss": (checkpoints.tiny_gpt_oss, {}, "down_proj_bias"),
    "deepseek_v3": (checkpoints.tiny_deepseek, {}, {"topk_group": 4}),
    "deepseek_v3, as Moonlight": (
        checkpoints.tiny_deepseek,
        {
            "q_lora_rank": None,
            "n_shared_experts": 2,
            "rope_parameters": None,
            "n_group": 1,
            "topk_group": 1,
        },
        {"routed_scaling_factor": 2.0},
    ),
    "deepseek_v3, biases": (
        checkpoints.tiny_deepseek,
        {"attention_bias": True, "rope_interleave": False, "norm_topk_prob": False},
        {"rope_interleave": True},
    ),
    "gpt2": (tiny_gpt2, {}, "wpe"),
    "gpt2, untied": (tiny_gpt2, {"tie_word_embeddings": False, "n_inner": 50}, "lm_head"),
    "gpt2, scaled by layer": (
        tiny_gpt2,
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_by_inverse_layer_idx": False},
    ),
    "gpt2, not scaled": (tiny_gpt2, {"scale_attn_weights": False}, {"scale_attn_weights": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_and_would_not_without_the_feature(case, tmp_path, caplog):
    write, config, feature = CASES[case]
    folder = write(tmp_path / "model", **config)
    with caplog.at_level(logging.INFO, "headrace"):
        for name in FLOAT_KERNELS:
            assert distance(folder, oracle(folder), cpu_isa=name) < 1e-3
        assert divergence(folder, oracle(folder), dtype="float16") < 2e-4
    assert "runs on the tuned decoder" in caplog.text and "Warning" not in caplog.text

    without = shutil.copytree(folder, tmp_path / "without")
    if isinstance(feature, dict):
        edit_json(without / "config.json", **feature)
    else:
        edit_tensors(
            without, lambda all: {n: t * 0.9 if feature in n else t for n, t in all.items()}
        )
    assert distance(folder, oracle(without)) > 1e-2


@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 256])
@pytest.mark.parametrize(("heads", "kv_heads"), [(7, 1), (3, 3)])
def test_shapes_that_fill_no_tile(tmp_path, head_dim, heads, kv_heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    folder = tiny_qwen3(tmp_path, hidden_size=105, intermediate_size=131, vocab_size=1009, **shape)
    for name in instruction_sets():
        assert distance(folder, oracle(folder), cpu_isa=name) < 1e-3
        assert divergence(folder, oracle(folder), cpu_isa=name, dtype="float16") < 2e-4


@pytest.mark.parametrize(
    ("stored", "rounds"), [(torch.bfloat16, True), (torch.float16, True), (torch.float32, False)]
)
def test_by_default_only_a_16_bit_checkpoint_is_rounded(tmp_path, caplog, stored, rounds):
    folder = tiny_llama(tmp_path, dtype=stored)
    with caplog.at_level(logging.INFO, "headrace"):
        gap = distance(folder, oracle(folder), dtype="auto")
    if rounds and instruction_sets() != ["portable"]:
        assert 1e-4 < gap < 0.05 and "as 12-bit integers, int16 KV cache" in caplog.text
    else:
        assert gap < 1e-4 and "in float32, float32 KV cache" in caplog.text


def test_the_fallback_keeps_a_float32_cache(tmp_path):
    folder = checkpoints.tiny_cohere2(tmp_path)
    assert distance(folder, oracle(folder), dtype="auto") < 1e-5
    with pytest.raises(InvalidOptionError, match="kv_cache_dtype is 'int8', which needs the tuned"):
        distance(folder, oracle(folder), kv_cache_dtype="int8")


def test_an_int8_cache_stays_close(tiny):
    assert 1e-5 < divergence(tiny, oracle(tiny), kv_cache_dtype="int8") < 3e-3


def test_gemma3_with_a_vision_tower_runs_as_text(tmp_path, caplog):
    text = json.loads((tiny_gemma3(tmp_path / "text") / "config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    folder = tmp_path / "model"
    save_random(transformers.Gemma3ForConditionalGeneration(config), folder, torch.bfloat16)
    with caplog.at_level(logging.INFO, "headrace"):
        assert distance(folder, oracle(folder)) < 1e-3
        edit_json(folder / "config.json", dtype=None)  # which leaves the one in text_config
        distance(folder, oracle(folder), dtype="auto")
    assert "runs on the tuned decoder" in caplog.text and "Warning" not in caplog.text
    assert ("int16 KV cache" in caplog.text) == (instruction_sets() != ["portable"])


@pytest.mark.parametrize("bias", [False, True])
def test_internlm2_is_a_llama_rearranged(tmp_path, bias):
    llama = tiny_llama(tmp_path / "llama", head_dim=12, attention_bias=bias)

    right, wrong = (as_internlm2(llama, tmp_path / str(i), bias, i) for i in (True, False))
    assert distance(right, oracle(llama)) < 1e-3
    assert distance(wrong, oracle(llama)) > 1e-2
