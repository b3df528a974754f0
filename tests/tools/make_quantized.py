"""Writes tests/fixtures/quantized with llmcompressor, auto-round and GPTQModel.

    make .venv-tools/.ready
    .venv-tools/bin/pip install --no-deps --requirement tests/tools/gptqmodel.txt
    GPTQMODEL_CPU_WORKERS=2 .venv-tools/bin/python -m tests.tools.make_quantized [NAME ...]

Beside each checkpoint go the logits that transformers gives in float32, for the weights as those
programs read them back.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.checkpoints import edit_tensors, oracle, tiny_model
from tests.support.quantized import FIXTURES, save_expected

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "head_dim": 32, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"hidden_size": 64, "head_dim": 16}


def original(folder, model_type, dtype, **settings):
    tiny_model(folder, model_type, dtype, **SIZES | settings)
    edit_tensors(folder, lambda all: {n: t / (1 + (t.ndim > 1)) for n, t in all.items()})
    words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = {"eos_token": "1", "pad_token": "2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(folder)


def samples(vocab_size=64, count=16, length=64):
    rows = torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": [1] * length} for row in rows.tolist()]


def by_llmcompressor(source, target, scheme, ignore=(), calibrates=False, **weights):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"]).model_dump()
    group["weights"] |= weights
    recipe = QuantizationModifier(
        config_groups={"all": QuantizationScheme(**group)}, ignore=["lm_head", *ignore]
    )
    data = {"dataset": Dataset.from_list(samples())} if calibrates else {}
    oneshot(model=str(source), recipe=recipe, output_dir=str(target), **data)


def by_auto_round(source, target, format, **settings):
    from auto_round import AutoRound

    rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(target), format=format)
    [saved] = target.rglob("config.json")
    for file in list(saved.parent.iterdir()):
        file.rename(target / file.name)


def by_gptqmodel(source, target, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config)
    model.quantize(samples())
    model.save(str(target))


def read_back(source, target):
    """The original model, with each weight as its program's own code turns it into floats."""
    model, config = oracle(source), json.loads((target / "config.json").read_text())
    method = config["quantization_config"]["quant_method"]
    read = {"compressed-tensors": _decompressed, "fp8": _widened}.get(method, _probed)
    weights = read(target)
    for name, weight in model.named_parameters():
        layer, _, kind = name.rpartition(".experts.")
        if layer and name not in weights:
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            each = [[f"{layer}.experts.{n}.{p}.weight" for p in parts] for n in range(len(weight))]
            weights[name] = torch.stack([torch.cat([weights[n] for n in names]) for names in each])
        weight.data = weights[name].float()
    return model


def _decompressed(folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from safetensors.torch import load_file

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    [scheme] = QuantizationConfig(**settings).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    tensors = load_file(folder / "model.safetensors")
    for module in [n.removesuffix(".weight_scale") for n in tensors if n.endswith("weight_scale")]:
        own = {n.removeprefix(module + "."): t for n, t in tensors.items() if module + "." in n}
        own["weight_scale"] = own["weight_scale"].float()
        tensors[f"{module}.weight"] = compressor.decompress(own, scheme)["weight"]
    return tensors


def _widened(folder):
    from auto_round.utils.weight_handler import _dequant_fp8_linear_weight
    from safetensors.torch import load_file

    block = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".weight_scale" in name]:
        weight = name.partition("_scale")[0]
        tensors[weight] = _dequant_fp8_linear_weight(
            tensors[weight], tensors[name], block.get("weight_block_size")
        )
    return tensors


def _probed(folder):
    from gptqmodel import BACKEND, GPTQModel

    is_awq = (
        "awq" in json.loads((folder / "config.json").read_text())["quantization_config"].values()
    )
    backend = BACKEND.TORCH_AWQ if is_awq else BACKEND.TORCH
    model = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
    tensors = dict(model.state_dict())
    for name, module in model.named_modules():
        if hasattr(module, "qweight"):
            module.bias = None
            tensors[f"{name}.weight"] = module(torch.eye(module.in_features).half()).T
    return tensors


def llama(make, dtype=torch.bfloat16, **settings):
    return partial(original, model_type="llama", dtype=dtype), partial(make, **settings)


def of_type(model_type, config, make, **settings):
    write = partial(original, model_type=model_type, dtype=torch.float16, **config)
    return write, partial(make, **settings)


HALF, ACT_ORDER = torch.float16, {"desc_act": True, "act_group_aware": False, "sym": False}
UNTIED = {"tie_word_embeddings": False}
CHECKPOINTS = {
    "w4a16": llama(by_llmcompressor, scheme="W4A16", group_size=64),
    "w4a16-asymmetric-no-v": llama(
        by_llmcompressor, scheme="W4A16_ASYM", group_size=32, ignore=["re:.*v_proj"]
    ),
    "w4a16-experts": of_type(
        "qwen3_moe", EXPERTS, by_llmcompressor, scheme="W4A16", group_size=32, ignore=["re:.*gate$"]
    ),
    "w8a16": llama(by_llmcompressor, torch.float32, scheme="W8A16", group_size=64),
    "w8a8": of_type("phi3", {}, by_llmcompressor, scheme="W8A8"),
    "fp8-tensor": llama(by_llmcompressor, scheme="FP8", calibrates=True),
    "fp8-channel": llama(by_llmcompressor, scheme="FP8_DYNAMIC"),
    "fp8-block": llama(by_llmcompressor, scheme="FP8_BLOCK"),
    "fp8-own-block": of_type(
        "llama", {"intermediate_size": 256}, by_auto_round, format="fp8", scheme="FP8_BLOCK"
    ),
    "awq": of_type("qwen2", {}, by_auto_round, format="auto_awq", group_size=64, sym=False),
    "gptq-8": llama(by_auto_round, HALF, format="auto_gptq", scheme="W8A16", group_size=-1),
    "gptq-act-order": llama(by_gptqmodel, HALF, bits=4, group_size=64, **ACT_ORDER),
    "gptq-v2": llama(by_gptqmodel, HALF, bits=4, group_size=32, sym=False, format="gptq_v2"),
    "gptq-experts": of_type("qwen3_moe", EXPERTS, by_gptqmodel, bits=4, group_size=32, **ACT_ORDER),
}


def make(name):
    write, quantize = CHECKPOINTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        write(source := Path(scratch, "original"))
        quantize(source, made := Path(scratch, "quantized"))
        shutil.rmtree(target := FIXTURES / "quantized" / name, ignore_errors=True)
        target.mkdir(parents=True)
        save_expected(read_back(source, made), target / "expected.npy")
        for file in (made / "config.json", *made.glob("model*.safetensors*")):
            shutil.copyfile(file, target / file.name)


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        with tempfile.TemporaryDirectory() as logs, contextlib.chdir(logs):  # for its logs
            make(name)
