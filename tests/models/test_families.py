"""Tiny random checkpoints give transformers' fp32 logits, and broken ones are refused by name."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import LLM, ModelError, SamplingParams, hub
from headrace.models.families import read_architecture
from headrace.models.loading import load_decoder
from headrace.ops.cpu.backend import CpuBackend, instruction_sets
from headrace.ops.interface import Batch, Span
from headrace.ops.reference.backend import ReferenceBackend
from tests.support.checkpoints import edit_json, oracle, tiny_gpt2, tiny_llama
from tests.support.engines import random_prompt

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
CASES = {
    "llama": (tiny_llama, {}),
    "llama, tied, float16": (tiny_llama, {"tie_word_embeddings": True, "dtype": torch.float16}),
    "llama, biases": (tiny_llama, {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "llama, llama3 rope": (tiny_llama, {"rope_parameters": LLAMA3_ROPE}),
    "llama, linear rope": (tiny_llama, {"rope_parameters": LINEAR_ROPE}),
    "gpt2": (tiny_gpt2, {}),
    "gpt2, untied": (tiny_gpt2, {"tie_word_embeddings": False, "n_inner": 50}),
    "gpt2, scaled by layer": (tiny_gpt2, {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2, not scaled": (tiny_gpt2, {"scale_attn_weights": False}),
}


def chunked_logits(folder, backend, prompts, chunk):
    """All positions of two prompts of one length, a chunk of each in every batch."""
    shape = read_architecture(folder)
    model = load_decoder(shape, hub.fetch_weights(str(folder), folder), backend)
    caches = [backend.kv_cache(0, 16, shape.kv_heads, shape.head_dim) for _ in shape.layers]
    forward = backend.compile(lambda ops: model.forward(ops, caches), 2 * chunk, 2 * chunk)
    table = np.random.default_rng(0).permutation(16).astype(np.int32).reshape(1, 2, 8)
    logits = []
    for start in range(0, len(prompts[0]), chunk):
        pieces = [prompt[start : start + chunk] for prompt in prompts]
        spans = [Span(row, start, len(piece)) for row, piece in enumerate(pieces)]
        tokens = pieces[0] + pieces[1]
        rows = forward(Batch(tokens, spans, table, list(range(len(tokens)))))
        logits.append(rows.clone().unflatten(0, (2, -1)))
    return torch.cat(logits, 1)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, tmp_path):
    write, config = CASES[case]
    folder = write(tmp_path, **config)
    prompts = [random_prompt(100, seed) for seed in range(2)]
    expected = oracle(folder)(torch.tensor(prompts)).logits.detach()
    for backend in (ReferenceBackend(), *(CpuBackend(2, name) for name in instruction_sets())):
        logits = chunked_logits(folder, backend, prompts, chunk=33)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_shards_load_and_a_missing_one_is_named(tiny, tmp_path):
    oracle(tiny).save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    params = SamplingParams(max_tokens=5, logprobs=0)
    assert LLM(tmp_path).generate([[5, 6]], params) == LLM(tiny).generate([[5, 6]], params)
    shards[1].unlink()
    with pytest.raises(ModelError, match=shards[1].name):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "type is 't5'; Headrace runs .*llama"),
        ({"hidden_act": "relu"}, "activation is 'relu'"),
        ({"rope_parameters": LINEAR_ROPE | {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[100, 72\].*\[64, 72\]"),
    ],
)
def test_a_configuration_that_cannot_run_is_refused(tiny, tmp_path, config, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", **config)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


def test_an_untied_model_without_a_head_is_refused(tiny, tmp_path):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors["lm_head.weight"]
    save_file(tensors, file)
    with pytest.raises(ModelError, match=r"no tensor lm_head\.weight"):
        LLM(file.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_file_cut_short_is_named(tiny, tmp_path, name):
    file = shutil.copytree(tiny, tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ModelError, match=f"cannot read .*{name}"):
        LLM(file.parent)
