"""Checkpoints that llmcompressor, auto-round and GPTQModel have written."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file

from headrace import LLM, InvalidOptionError, ModelError, SamplingParams
from headrace.engine.export import export_model
from headrace.models.families import read_decoder
from headrace.store.source import Source
from tests.support.checkpoints import edit_json, edit_tensors, tiny_cohere2
from tests.support.quantized import CHECKPOINTS, PROMPT, error_of, expected, kept_logits

DOWN = "model.layers.0.mlp.down_proj"


def copy_of(name, folder, **settings):
    folder = shutil.copytree(CHECKPOINTS[name], folder / name)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | settings)
    return folder


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_are_those_of_the_weights_in_the_file(name, caplog):
    folder, wanted = CHECKPOINTS[name], expected(CHECKPOINTS[name])
    # Their own programs widen these to 16 bits only.
    tolerance = 0.01 if name == "fp8-own-block" else 1.5e-3 if "q" in name else 1e-5
    with caplog.at_level(logging.WARNING, "headrace"):
        assert error_of(kept_logits(folder, dtype="float32"), wanted) < tolerance
    assert not caplog.text
    assert error_of(kept_logits(folder), wanted) < 0.03


def test_the_fixtures_have_what_their_names_say():
    def tensors(name):
        return load_file(CHECKPOINTS[name] / "model.safetensors")

    groups = tensors("gptq-act-order")[f"{DOWN}.g_idx"]
    assert not groups.equal(groups.sort().values)
    mixed = tensors("w4a16-asymmetric-no-v")
    assert f"{DOWN}.weight_zero_point" in mixed
    assert mixed["model.layers.0.self_attn.v_proj.weight"].dtype == torch.bfloat16
    assert tensors("fp8-tensor")[f"{DOWN}.weight_scale"].numel() == 1
    assert tensors("fp8-own-block")[f"{DOWN}.weight_scale_inv"].shape == (1, 2)


@pytest.mark.parametrize(("name", "other"), [("gptq-v2", "gptq"), ("gptq-act-order", "gptq_v2")])
def test_the_convention_for_zero_points_matters(tmp_path, name, other):
    folder = copy_of(name, tmp_path, checkpoint_format=other, format=other)
    assert error_of(kept_logits(folder, dtype="float32"), expected(folder)) > 0.1


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-channel"])
def test_the_method_fp8_has_the_same_tensors(tmp_path, name):
    folder = copy_of(name, tmp_path)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert kept_logits(folder).equal(kept_logits(CHECKPOINTS[name]))


def test_compressed_tensors_may_list_each_inputs_group(tmp_path):
    """Its earlier versions did, for act-order. Here the MLP's units are shuffled to get that."""
    order = torch.randperm(192, generator=torch.Generator().manual_seed(0))

    def shuffled(tensors):
        for name in [name for name in tensors if "gate_proj" in name or "up_proj" in name]:
            tensors[name] = tensors[name] if "shape" in name else tensors[name][order]
        codes = tensors[f"{DOWN}.weight_packed"].view(torch.uint8)[:, order]
        tensors[f"{DOWN}.weight_packed"] = codes.contiguous().view(torch.int32)
        tensors[f"{DOWN}.weight_g_idx"] = (order // 64).int()

    folder = edit_tensors(copy_of("w8a16", tmp_path), shuffled)
    assert error_of(kept_logits(folder, dtype="float32"), expected(folder)) < 1e-5
    edit_json(
        folder / "config.json",
        quantization_config={
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            **_weights(actorder="group"),
        },
    )
    with pytest.raises(ModelError, match=r"lacks .*weight_g_idx"):
        LLM(folder)


def test_a_bias_that_the_model_lacks_is_named_unless_it_is_zero(tmp_path, caplog):
    biases = {f"{DOWN}.bias": torch.ones(128), "model.layers.0.mlp.up_proj.bias": torch.zeros(192)}
    with caplog.at_level(logging.WARNING, "headrace"):
        LLM(edit_tensors(copy_of("gptq-8", tmp_path), lambda all: all | biases))
    assert f"{DOWN}.bias" in caplog.text and "up_proj" not in caplog.text


@pytest.mark.parametrize("name", ["gptq-act-order", "gptq-experts", "w4a16-asymmetric-no-v"])
def test_a_request_has_the_same_bits_alone_and_in_a_batch(name):
    params = SamplingParams(max_tokens=8, logprobs=3, ignore_eos=True)
    llm = LLM(CHECKPOINTS[name], enable_prefix_caching=False, max_num_batched_tokens=23)
    together = llm.generate([PROMPT[:length] for length in (40, 3, 17, 9, 30)], params)
    assert llm.generate([PROMPT[:17]], params) == together[2:3]


def test_an_export_keeps_the_weights_as_they_are(tmp_path):
    export_model(Source.named(CHECKPOINTS["awq"]), tmp_path / "export")
    assert kept_logits(tmp_path / "export").equal(kept_logits(CHECKPOINTS["awq"]))


def test_it_is_never_rounded_again():
    with pytest.raises(InvalidOptionError, match=r"'int8', but this model is quantized already"):
        LLM(CHECKPOINTS["awq"], quantization="int8")


def _weights(**settings):
    return {"config_groups": {"all": {"weights": {"num_bits": 4, "strategy": "group"} | settings}}}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ("awq", {"quant_method": ["awq"]}, r"the method \['awq'\]"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"group_size": "many"}, "config.json is malformed"),
        ("gptq-8", {"bits": 3}, "bits 3.*4 or 8"),
        ("gptq-8", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-8", {"is_marlin_format": True}, "is_marlin_format True"),
        ("gptq-8", {"dynamic": {"down_proj": {"bits": 2}}}, "bits 2"),
        ("w4a16", {"format": "nvfp4-pack-quantized", **_weights()}, "'nvfp4-pack-quantized'"),
        ("w4a16", _weights(type="float"), "num_bits 4"),
        ("w4a16", _weights(strategy="tensor_group"), "strategy 'tensor_group'"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (
            "w4a16",
            {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "transforms at 'input'",
        ),
    ],
)
def test_any_other_method_is_refused_by_name_from_the_configuration_alone(
    tmp_path, name, settings, message
):
    with pytest.raises(ModelError, match=message):
        read_decoder(copy_of(name, tmp_path, **settings))


def test_a_model_outside_the_tuned_families_is_refused(tmp_path):
    edit_json(tiny_cohere2(tmp_path) / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(ModelError, match=r"needs the tuned decoder.*'cohere2'"):
        LLM(tmp_path)


def _set(index, value):
    def change(tensor):
        tensor.view(torch.uint8 if tensor.element_size() == 1 else tensor.dtype)[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "kind", "change", "problem"),
    [
        ("gptq-act-order", "qweight", lambda t: t[1:], "has shape"),
        ("gptq-act-order", "scales", lambda t: t[1:], "has shape"),
        ("gptq-act-order", "qzeros", lambda t: t[1:], "has shape"),
        ("gptq-act-order", "g_idx", _set(5, 3), "names a group outside"),
        ("gptq-act-order", "g_idx", _set(5, -1), "names a group outside"),
        ("awq", "qweight", lambda t: t.float(), "is torch.float32"),
        ("awq", "scales", _set((1, 1), torch.inf), "has a scale that is not finite"),
        ("w4a16", "weight_packed", lambda t: t[:, 1:].contiguous(), "has shape"),
        ("w4a16", "weight_scale", lambda t: t[:, :1].contiguous(), "has shape"),
        ("fp8-block", "weight", _set((0, 0), 0xFF), "has a weight that is not a number"),
        ("fp8-block", "weight", lambda t: t.view(torch.float8_e5m2), "is torch.float8_e5m2"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_with_its_file(tmp_path, name, kind, change, problem):
    tensor = f"{DOWN}.{kind}"
    folder = edit_tensors(copy_of(name, tmp_path), lambda all: all | {tensor: change(all[tensor])})
    with pytest.raises(ModelError, match=f"model.safetensors, the tensor {tensor} {problem}"):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("awq", "qzeros"),
        ("gptq-act-order", "g_idx"),
        ("w4a16-asymmetric-no-v", "weight_zero_point"),
    ],
)
def test_a_tensor_that_is_missing_is_named(tmp_path, name, kind):
    folder = edit_tensors(copy_of(name, tmp_path), lambda all: all.__delitem__(f"{DOWN}.{kind}"))
    with pytest.raises(ModelError, match=f"lacks '{DOWN}.{kind}'"):
        LLM(folder)


def test_a_file_that_is_cut_short_names_the_first_tensor_that_it_lacks(tmp_path):
    file = copy_of("w4a16", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match=rf"{file}.*cut short within the tensor 'model\..*again"):
        LLM(file.parent)
