"""What is particular to mixtures of experts. They are in the tests of every family too."""

import pytest
from safetensors import safe_open

from headrace import LLM, ModelError, RaggedEngine, SamplingParams
from headrace.scheduling.costs import StepCosts
from tests.support.checkpoints import (
    LLAMA_VARIANTS,
    MIXTURES,
    edit_json,
    edit_tensors,
    oracle,
    tiny_mixtral,
)
from tests.support.engines import random_prompt, stats

PARAMS = SamplingParams(max_tokens=20, logprobs=2)


def output(folder, **options):
    return LLM(folder, **options).generate([random_prompt(30)], PARAMS)


def names(file):
    with safe_open(file, "pt") as tensors:
        return set(tensors.keys())


@pytest.mark.parametrize("write", MIXTURES)
def test_the_hubs_names_and_those_of_transformers_5_give_the_same_bits(write, tmp_path, caplog):
    hub, own = write(tmp_path / "hub"), tmp_path / "own"
    oracle(hub).bfloat16().save_pretrained(own, save_original_format=False)
    assert names(hub / "model.safetensors") != names(own / "model.safetensors")
    assert output(own) == output(hub) and "Warning" not in caplog.text


@pytest.mark.parametrize("chosen", [0, 99])
def test_an_impossible_routing_is_refused_by_name(tmp_path, chosen):
    edit_json(tiny_mixtral(tmp_path) / "config.json", num_experts_per_tok=chosen)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=f"num_experts_per_tok is {chosen}"):
        LLM(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    with pytest.raises(ModelError, match=f"lacks '{name}'"):
        LLM(edit_tensors(tiny_mixtral(tmp_path), lambda tensors: tensors.__delitem__(name)))


def test_an_export_quantizes_the_experts_but_no_gate(tmp_path):
    RaggedEngine(MIXTURES[1](tmp_path / "model"), quantization="int4").serialize(
        tmp_path / "export"
    )
    stored = names(tmp_path / "export/fused-0001.safetensors")
    scaled = {name.split(".")[2] for name in stored if name.endswith(".scales")}
    assert scaled == {"qkv", "attention_out", "experts_in", "experts_out", "mlp_in", "mlp_out"}
    assert {"layers.0.router.weight", "layers.0.shared_gate.weight"} < stored


@pytest.mark.parametrize("write", MIXTURES + LLAMA_VARIANTS)
def test_drafts_change_no_bit(write, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "seconds", lambda self, work: 10 * work.steps + work.tokens / 2)
    llm = LLM(write(tmp_path), speculative=tmp_path)
    assert llm.generate([random_prompt(30)], PARAMS) == output(tmp_path)
    assert stats(llm).accepted_draft_tokens > 5
