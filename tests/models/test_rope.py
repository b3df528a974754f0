import json
import shutil

import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace import (
    LLM,
    InvalidOptionError,
    InvalidRequestError,
    ModelError,
    RaggedEngine,
    SamplingParams,
)
from tests.support.checkpoints import edit_json, oracle, tiny_llama, tiny_phi4
from tests.support.engines import chosen, distance, random_prompt, stats

ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 8.0} | ORIGINAL
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    | ORIGINAL,
    "yarn": YARN,
    "yarn, own ramp": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False},
    "yarn, own factor": YARN | {"attention_factor": 0.8},
    "yarn, mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7},
}


def with_rope(tiny, folder, **settings):
    config = json.loads((shutil.copytree(tiny, folder) / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.mark.parametrize("case", SCALINGS)
@pytest.mark.parametrize(
    "spelling", ["rope_parameters", "rope_scaling.rope_type", "rope_scaling.type"]
)
def test_each_scaling_in_each_spelling(tiny, tmp_path, case, spelling):
    rope = dict(SCALINGS[case])
    if spelling.endswith(".type"):
        rope["type"] = rope.pop("rope_type")
    settings = {"rope_scaling": rope, "rope_theta": 500.0}
    if spelling == "rope_parameters":
        settings = {spelling: rope | {"rope_theta": 500.0}}
    folder = with_rope(tiny, tmp_path / "scaled", **settings)
    assert distance(folder, oracle(folder)) < 1e-3
    plain = with_rope(tiny, tmp_path / "plain", rope_scaling=None, rope_theta=500.0)
    assert distance(plain, oracle(plain)) < 1e-3 < 1e-2 < distance(folder, oracle(plain))
    assert distance(plain, oracle(tiny)) > 1e-2


def test_an_unknown_type_is_refused_by_name(tiny, tmp_path):
    with pytest.raises(ModelError, match="unknown rope_type 'spiral'"):
        LLM(with_rope(tiny, tmp_path / "model", rope_scaling={"type": "spiral", "factor": 2.0}))


def test_yarn_lengthens_the_context_as_qwen_documents_it(tiny, tmp_path):
    folder = with_rope(tiny, tmp_path / "model", rope_scaling=YARN, max_position_embeddings=64)
    assert len(LLM(folder).generate([random_prompt(500)])[0].token_ids) == 12


def test_longrope_takes_its_factors_from_max_model_len_and_rotates_a_part_of_each_head(tmp_path):
    folder, long, short = tiny_phi4(tmp_path), random_prompt(100), random_prompt(20)

    def gap(prompt, **options):
        ours = RaggedEngine(folder, dtype="float32", **options).put([0], [prompt])[0]
        return (ours - oracle(folder)(torch.tensor([prompt])).logits[0, -1]).abs().max()

    # transformers goes by the prompt's own length.
    assert max(gap(long), gap(long[:31], max_model_len=31), gap(short, max_model_len=30)) < 1e-3
    assert gap(short) > 1e-2


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    rope = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 1e4}
    folder = tiny_llama(tmp_path_factory.mktemp("dynamic"), rope_parameters=rope)
    edit_json(folder / "config.json", max_position_embeddings=64)
    return folder


def pinned(folder, length):
    model = oracle(folder)
    rotary = model.model.rotary_emb
    rotary.inv_freq = ROPE_INIT_FUNCTIONS["dynamic"](model.config, seq_len=length)[0]
    rotary.rope_type = "default"
    return model


def test_dynamic_ntk_is_fixed_by_each_prompt_through_preemption_and_the_prefix_cache(dynamic):
    # They start alike, but only the two within the trained length may share blocks.
    prompts = [random_prompt(150)[:length] for length in (40, 60, 100, 150)]
    llm = LLM(dynamic, dtype="float32", max_num_batched_tokens=23, kv_cache_tokens=208)
    results = llm.generate(prompts, SamplingParams(max_tokens=40, logprobs=0))
    assert stats(llm).preemptions > 0 and stats(llm).prefix_cache_hit_tokens == 32
    for prompt, result in zip(prompts, results, strict=True):

        def expected(length, prompt=prompt, result=result):
            logits = pinned(dynamic, length)(torch.tensor([prompt + result.token_ids])).logits[0]
            return logits[len(prompt) - 1 :].log_softmax(-1)[range(40), result.token_ids].tolist()

        assert chosen(result.logprobs) == pytest.approx(expected(max(64, len(prompt))), abs=1e-3)
        assert chosen(result.logprobs) != pytest.approx(expected(len(prompt) + 40), abs=1e-2)


def test_the_ragged_engine_takes_its_ntk_length_as_an_option(dynamic):
    assert distance(dynamic, pinned(dynamic, 1000), ntk_length=1000) < 1e-3
    assert distance(dynamic, pinned(dynamic, 64)) < 1e-3 < distance(dynamic, pinned(dynamic, 1000))


def test_dynamic_ntk_takes_any_length_but_cannot_roll(dynamic):
    assert len(LLM(dynamic, max_model_len=1000).generate([random_prompt(995)])[0].token_ids) == 5
    with pytest.raises(InvalidOptionError, match="'roll', but this model has dynamic NTK"):
        LLM(dynamic, context_overflow="roll")
    with pytest.raises(InvalidRequestError, match="'roll', but this model has dynamic NTK"):
        LLM(dynamic).generate([[5]], SamplingParams(context_overflow="roll"))
