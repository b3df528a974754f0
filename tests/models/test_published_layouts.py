"""Checkpoints load as published: with towers, extra prediction heads and packed experts."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks import published_shapes
from headrace import LLM, InvalidOptionError, ModelError, RaggedEngine
from headrace.models.families import read_decoder
from headrace.ops.cpu.backend import CpuBackend, instruction_sets
from headrace.ops.grouped import FLOAT4
from headrace.step import BLOCK_TOKENS
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.sharding import Slice
from headrace.weights.spec import ExpertMatrices, Matrix, Norm
from tests.parallel.test_sharding import gap, sharded_logits
from tests.support import checkpoints
from tests.support.checkpoints import edit_json, edit_tensors, oracle
from tests.support.engines import distance, divergence
from tests.support.reference import ReferenceBackend

LARGEST = ("deepseek-v3.1", "kimi-k2", "qwen3-next-80b-a3b")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n in LARGEST)) for n in published_shapes.NAMES],
)
def test_every_published_tensor_is_found_in_its_shape_or_known_to_be_unused(name, tmp_path, caplog):
    files = published_shapes.write_hollow(name, tmp_path)
    checkpoint = Checkpoint(files, read_decoder(tmp_path).weight_map)
    assert "Warning" not in caplog.text

    def corner(matrix):
        return Slice([range(1)], range(32), matrix.bias)

    for weight in (each for part in checkpoint.parts for each in part.values()):
        if isinstance(weight, ExpertMatrices):
            checkpoint.expert_biases(weight, corner(weight.each))
            read = checkpoint.expert(weight, weight.count - 1, corner(weight.each))
        elif isinstance(weight, Matrix):
            read = checkpoint.matrix(weight, corner(weight))[0]
        else:
            read = (
                checkpoint.norm(weight)
                if isinstance(weight, Norm)
                else checkpoint.vector(weight, [range(1)])
            )
        if hasattr(read, "floats"):
            assert read.floats(torch.arange(1).numpy()).shape == (1, 32)


@pytest.mark.parametrize(
    ("name", "token_bytes"),
    [
        ("qwen3.5-0.8b", 6 * 2 * (2 * 256 * 2 + 4)),  # six layers of 24
        ("deepseek-v3.1", 61 * (512 + 64) * 2),
        ("gemma-4-e2b", 12 * (2 * 256 * 2 + 4) + 3 * (2 * 512 * 2 + 4)),  # 15 of 35
    ],
)
def test_only_attention_and_latents_grow_with_a_sequence(name, token_bytes, tmp_path):
    published_shapes.write_config(name, tmp_path)
    growing = [each for each in read_decoder(tmp_path).shape.caches if each.kind != "recurrent"]
    backend = CpuBackend(1, dtype="float16")
    assert sum(map(backend.block_bytes, growing)) == token_bytes * BLOCK_TOKENS


QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
GEMMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "write", "tower"),
    [
        ("qwen3_5", checkpoints.tiny_qwen3_5, QWEN_TOWER),
        ("qwen3_5_moe", checkpoints.tiny_qwen3_5_moe, QWEN_TOWER),
        ("gemma4", checkpoints.tiny_gemma4, GEMMA_TOWER),
    ],
)
def test_a_model_with_a_vision_tower_runs_as_text(kind, write, tower, tmp_path, caplog):
    text = json.loads((write(tmp_path / "text") / "config.json").read_text())
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | {"pad_token_id": 0}, vision_config=tower, tie_word_embeddings=True
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    folder = checkpoints.save_random(model, tmp_path / "model", torch.float32)
    edit_tensors(
        folder, lambda all: all | {"mtp.fc.weight": torch.ones(2)} if "qwen" in kind else all
    )
    names = load_file(folder / "model.safetensors").keys()
    assert "model.language_model.norm.weight" in names and "lm_head.weight" not in names
    with caplog.at_level(logging.INFO, "headrace"):
        assert distance(folder, model) < 1e-3
    assert "runs on the tuned decoder" in caplog.text and "Warning" not in caplog.text


def in_mxfp4(folder, exponents=(121, 125)):
    """Makes its experts random ones in MXFP4. Gives transformers' model with those weights."""
    checkpoints.tiny_gpt_oss(folder, hidden_size=64, intermediate_size=160)
    model, generator = oracle(folder), torch.Generator().manual_seed(0)

    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = torch.randint(*exponents, shape, generator=generator).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()

    edit_tensors(folder, packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"}, dtype=None)
    return model


def test_mxfp4_experts_stay_at_four_bits(tmp_path, caplog):
    model = in_mxfp4(folder := tmp_path / "model")
    with caplog.at_level(logging.INFO, "headrace"):
        for name in instruction_sets():
            assert distance(folder, model, cpu_isa=name) < 1e-3
            assert 1e-7 < divergence(folder, model, cpu_isa=name) < 5e-3
    assert "used as they are" in caplog.text and "Warning" not in caplog.text
    checkpoint = Checkpoint([folder / "model.safetensors"], read_decoder(folder).weight_map)
    expert = checkpoint.expert(
        checkpoint.parts[1]["experts_out"], 0, Slice([range(64)], range(160), False)
    )
    assert expert.scheme[:2] == (FLOAT4, "exponent")

    whole = sharded_logits(folder, 1)
    for backend in (lambda: CpuBackend(1), ReferenceBackend):
        torch.testing.assert_close(sharded_logits(folder, 2, backend), whole, atol=1e-4, rtol=0)
    RaggedEngine(folder).serialize(tmp_path / "export")
    assert sharded_logits(tmp_path / "export", 1).equal(whole)
    with pytest.raises(InvalidOptionError, match="quantized already"):
        LLM(folder, quantization="int4")


def test_an_mxfp4_scale_that_is_no_number_is_refused(tmp_path):
    in_mxfp4(tmp_path, exponents=(250, 256))
    with pytest.raises(ModelError, match="gate_up_proj_scales has a scale that is not finite"):
        LLM(tmp_path)


@pytest.mark.parametrize("write", [checkpoints.tiny_deepseek, checkpoints.tiny_qwen3_next])
def test_fp8_in_blocks(write, tmp_path):
    """As DeepSeek and Qwen publish theirs, and with rows that end within a block."""
    plain, folder = (write(tmp_path / name, dtype=torch.float32) for name in ("plain", "fp8"))
    widened = {}

    def quantized(tensors):
        for name in [n for n in tensors if "_proj" in n and "_ba." not in n]:
            outputs, inputs = tensors[name].shape
            scales = 2.0 ** -torch.randint(6, 9, (-(-outputs // 32), -(-inputs // 32)))
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:outputs, :inputs]
            codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": scales}
            widened[name] = codes.float() * spread

    edit_tensors(folder, quantized), edit_tensors(plain, lambda all: all | widened)
    method = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    edit_json(folder / "config.json", quantization_config=method)
    assert distance(folder, oracle(plain)) < 1e-3
    assert gap(sharded_logits(folder, 2), plain) < 1e-3


def test_kimi_k2_is_a_deepseek(tmp_path):
    model = oracle(checkpoints.tiny_deepseek(tmp_path))
    edit_json(tmp_path / "config.json", model_type="kimi_k2")
    assert distance(tmp_path, model) < 1e-3


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("qwen3.5-0.8b", "linear_num_key_heads", 0),
        ("qwen3.5-0.8b", "linear_num_value_heads", 24),
        ("qwen3.5-0.8b", "linear_conv_kernel_dim", 17),
        ("gemma-4-26b-a4b", "sliding_window", 0),
        ("gemma-4-26b-a4b", "top_k_experts", 129),
        ("gpt-oss-20b", "num_experts_per_tok", 0),
        ("deepseek-v3.1", "n_group", None),
        ("deepseek-v3.1", "scoring_func", "softmax"),
    ],
)
def test_a_wrong_field_is_named(name, field, value, tmp_path):
    config = published_shapes.write_config(name, tmp_path)["config"]
    config.get("text_config", config)[field] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=f"{field} is {value!r} in config.json; it must be"):
        read_decoder(tmp_path)


def test_a_latent_cache_refuses_eight_bits(tmp_path):
    with pytest.raises(InvalidOptionError, match="kv_cache_dtype is 'int8', but this model caches"):
        LLM(checkpoints.tiny_deepseek(tmp_path), kv_cache_dtype="int8")
