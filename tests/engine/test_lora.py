"""LoRA adapters against PEFT, and beside each other."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import (
    LLM,
    InvalidOptionError,
    InvalidRequestError,
    LoRARequest,
    ModelError,
    RaggedEngine,
    SamplingParams,
)
from headrace.ops.cpu.backend import instruction_sets
from tests.support import checkpoints
from tests.support.checkpoints import edit_json, oracle, tiny_llama, tiny_model
from tests.support.engines import assert_idle, chosen, random_prompt, stats
from tests.support.lora import peft_logprobs, random_adapter
from tests.support.quantized import CHECKPOINTS, GGUFS
from tests.support.widened import widened

PROMPT = random_prompt(50)
PATTERNS = {
    "rank_pattern": {"v_proj": 3, r"layers\.1\..*up_proj": 21},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 30, "down_proj": 2},
}
ADAPTERS = {
    "all": {},
    "patterns": PATTERNS,
    "rslora": {
        "use_rslora": True,
        "r": 40,
        "lora_alpha": 3,
        "target_modules": ["k_proj", "o_proj"],
    },
    "one layer": {"r": 1, "target_modules": ["gate_proj", "v_proj"], "layers_to_transform": [0]},
}


def params(name="", **more):
    return SamplingParams(
        **{"max_tokens": 6, "logprobs": 2, "ignore_eos": True} | more, lora_name=name
    )


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {
        name: random_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed, **config)
        for seed, (name, config) in enumerate(ADAPTERS.items())
    }


def assert_is_pefts(result, base, adapter, tolerance=1e-4):
    prompt, ours = result.prompt_token_ids, chosen(result.logprobs)
    theirs = peft_logprobs(base, adapter, prompt, result.token_ids)
    assert ours == pytest.approx(theirs, abs=tolerance)
    if adapter:
        assert ours != pytest.approx(peft_logprobs(base, None, prompt, result.token_ids), abs=0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.01)])
def test_each_request_of_a_step_gets_pefts_result(tiny, adapters, dtype, tolerance):
    llm, names = LLM(tiny, dtype=dtype, lora_modules=adapters), ["", *adapters]
    results = llm.generate([PROMPT] * len(names), list(map(params, names)))
    assert stats(llm).prefix_cache_hit_tokens == 0
    for name, result in zip(names, results, strict=True):
        assert_is_pefts(result, tiny, adapters.get(name), tolerance)


FAMILIES = {
    "gpt2": (checkpoints.tiny_gpt2, {"fan_in_fan_out": True}),
    "fused": (checkpoints.tiny_phi4, {}),
    "gemma3": (checkpoints.tiny_gemma3, {}),
    "no gate": (lambda folder: tiny_model(folder, "starcoder2"), {}),
    "gate in one pass": (lambda folder: tiny_llama(folder, intermediate_size=128), {}),
    "hybrid": (checkpoints.tiny_qwen3_5, {}),
    "shared caches": (checkpoints.tiny_gemma4, {"exclude_modules": ["per_layer_model_projection"]}),
    "latent": (checkpoints.tiny_deepseek, {"target_modules": ["q_a_proj", "q_b_proj", "o_proj"]}),
    "beside experts": (checkpoints.tiny_qwen2_moe, {"target_modules": ["q_proj", "o_proj"]}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_get_pefts_result(tmp_path, family):
    write, config = FAMILIES[family]
    adapter = random_adapter(base := write(tmp_path / "base"), tmp_path / "adapter", **config)
    llm = LLM(base, dtype="float32", lora_modules={"a": adapter}, max_model_len=30)
    assert_is_pefts(llm.generate([PROMPT[:20]], params("a"))[0], base, adapter)


@pytest.mark.parametrize("isa", instruction_sets())
def test_a_request_has_the_same_bits_whatever_runs_beside_it(tiny, adapters, isa):
    names = ["", *adapters] * 3
    prompts = [random_prompt(5 + 4 * number) for number in range(len(names))]
    asked = [params(name, max_tokens=24) for name in names]
    options = {"cpu_isa": isa, "lora_modules": adapters}
    crowded = LLM(tiny, kv_cache_tokens=256, max_num_batched_tokens=61, **options)
    crowded.generate([[10]] * 5, asked[:5])  # so that none waits for its files
    steps, step = [], crowded.engine.step

    def watched():
        events = step()
        steps.append({event.request.params.lora_name for event in events})
        return events

    crowded.engine.step = watched
    together = crowded.generate(prompts, asked)
    assert set(names) in steps and stats(crowded).preemptions
    alone = LLM(tiny, num_threads=1, max_loras=1, **options)
    assert [
        alone.generate([p], each)[0] for p, each in zip(prompts, asked, strict=True)
    ] == together
    assert LLM(tiny, cpu_isa=isa).generate([prompts[0]], asked[0]) == together[:1]


def test_drafts_change_nothing(tiny, adapters):
    prompt, asked = (
        PROMPT[:6] * 6,
        params("all", max_tokens=30, logit_bias=dict.fromkeys(PROMPT[:2], 9)),
    )
    drafting = LLM(tiny, lora_modules=adapters, speculative="ngram")
    assert drafting.generate([prompt], asked) == LLM(tiny, lora_modules=adapters).generate(
        [prompt], asked
    )
    assert stats(drafting).draft_tokens


def test_only_the_same_weights_share_cache_blocks(tiny, adapters, tmp_path):
    llm, folder = LLM(tiny, dtype="float32", enable_lora=True, max_loras=1), tmp_path / "adapter"

    def hits_and_result(request):
        before = stats(llm).prefix_cache_hit_tokens
        [result] = llm.generate([PROMPT], params(), lora_request=request)
        return stats(llm).prefix_cache_hit_tokens - before, result

    shutil.copytree(adapters["all"], folder)
    first, other = LoRARequest("mine", 1, folder), LoRARequest("other", 2, adapters["rslora"])
    assert [hits_and_result(each)[0] for each in (None, first, other, first, None)] == [
        0,
        0,
        0,
        48,
        48,
    ]
    assert stats(llm).lora_loads == 3
    shutil.copytree(adapters["patterns"], folder, dirs_exist_ok=True)
    hits, result = hits_and_result(LoRARequest("mine", 1, folder, load_inplace=True))
    assert hits == 0
    assert_is_pefts(result, tiny, adapters["patterns"])


@pytest.mark.parametrize(
    "base",
    [CHECKPOINTS["gptq-act-order"], CHECKPOINTS["w4a16-asymmetric-no-v"], GGUFS["mixed"]],
    ids=lambda p: p.stem,
)
def test_it_works_over_a_quantized_checkpoint(tmp_path, base):
    adapter, prompt = (
        random_adapter(widened(base), tmp_path, size=0.15),
        random_prompt(20, vocab=64),
    )
    for dtype, tolerance in (("float32", 1e-4), ("auto", 0.1)):
        llm = LLM(base, dtype=dtype, lora_modules={"a": adapter})
        result = llm.generate([prompt, prompt], [params(), params("a")])[1]
        theirs = peft_logprobs(widened(base), adapter, prompt, result.token_ids)
        assert chosen(result.logprobs) == pytest.approx(theirs, abs=tolerance)
    assert theirs != pytest.approx(
        peft_logprobs(widened(base), None, prompt, result.token_ids), abs=0.3
    )


def test_it_works_over_our_own_int8(tiny, adapters):
    [result] = LLM(tiny, quantization="int8", lora_modules=adapters).generate(
        [PROMPT], params("all")
    )
    assert_is_pefts(result, tiny, adapters["all"], tolerance=0.15)


@pytest.mark.parametrize("how", ["bfloat16", "pickled", "tiny weights"])
def test_it_may_be_saved_in_other_ways(tiny, adapters, tmp_path, how):
    folder = shutil.copytree(adapters["all"], tmp_path / "adapter")
    tensors = load_file(adapters["all"] / (name := "adapter_model.safetensors"))
    if how == "pickled":
        torch.save(tensors, (folder / name).rename(folder / "adapter_model.bin"))
    elif how == "bfloat16":
        save_file({n: t.bfloat16() for n, t in tensors.items()}, folder / name)
    else:  # far outside float16's range
        save_file(
            {n: t * (1e8 if "lora_A" in n else 1e-8) for n, t in tensors.items()}, folder / name
        )
    [result] = LLM(tiny, lora_modules=[f"a={folder}"]).generate([PROMPT], params("a"))
    assert_is_pefts(result, tiny, folder, 0.01)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora is True.*DoRA is not supported"),
        ({"modules_to_save": ["norm"]}, "modules_to_save is"),
        ({"lora_bias": True}, "lora_bias is True"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights is 'olora'"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.* not LoRA"),
        ({"target_modules": ["lm_head"]}, "lm_head.* not LoRA"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.warning.PeftWarning")
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, config, message):
    model = oracle(tiny)
    with pytest.raises(ModelError, match=f"the adapter 'mine' cannot be used: .*{message}"):
        LLM(tiny, lora_modules={"mine": random_adapter(model, tmp_path, **config)})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"hidden_size": 48}, r"lora_B.weight has shape \[48, 5\], but .* call for \[72, 5\]"),
        ({"num_hidden_layers": 3}, r"layers\.2\..* is not LoRA on a linear layer of this model"),
        ({"num_hidden_layers": 1}, "trained for a model with fewer layers"),
    ],
)
@pytest.mark.parametrize("targets", [["down_proj"], ".*down_proj"])
def test_one_for_another_shape_is_refused(tiny, tmp_path, other, message, targets):
    adapter = random_adapter(
        tiny_llama(tmp_path / "other", **other), tmp_path / "a", target_modules=targets
    )
    with pytest.raises(ModelError, match=message):
        LLM(tiny, lora_modules={"mine": adapter})


def test_a_damaged_one_is_refused(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters["all"], tmp_path / "adapter")
    tensors = load_file(adapters["all"] / (file := folder / "adapter_model.safetensors").name)
    first, *others = sorted(tensors)

    def refused(message, **options):
        with pytest.raises(ModelError, match=message):
            LLM(tiny, lora_modules={"mine": folder}, **options)

    refused("it has rank 5, but max_lora_rank is 4", max_lora_rank=4)
    save_file(tensors | {first: tensors[first] / 0}, file)
    refused(f"{first} has a weight that is not finite")
    save_file({name: tensors[name] for name in others}, file)
    refused("has no lora_A beside it")
    file.write_bytes(file.read_bytes()[:-8])
    refused("cut short")
    file.unlink()
    refused("has no weights")
    edit_json(folder / "adapter_config.json", r=0)
    refused("r has 0 in")
    edit_json(folder / "adapter_config.json", peft_type="IA3")
    refused("peft_type is 'IA3'")


def test_mistakes_say_what_to_do(tiny, adapters, tmp_path):
    with pytest.raises(
        ModelError, match=f"is a LoRA adapter.*headrace serve {tiny} --lora-modules"
    ):
        LLM(adapters["all"])
    llm = LLM(tiny, lora_modules=adapters)
    with pytest.raises(InvalidRequestError, match=r"lora_name is 'rslor'.*did you mean rslora"):
        llm.generate([PROMPT], params("rslor"))
    for asked, message in (
        (LoRARequest("rslora"), "lora_name is 'all'"),
        (LoRARequest("a", 1, 5), "lora_path is 5"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate([PROMPT], params("all"), asked)
    with pytest.raises(ModelError, match="give the folder that PEFT saved"):
        LLM(tiny, lora_modules={"a": adapters["all"] / "adapter_config.json"})
    assert_idle(llm)
    with pytest.raises(InvalidRequestError, match="enable_lora=True"):
        LLM(tiny).generate([PROMPT], lora_request=LoRARequest("a", 1, adapters["all"]))
    with pytest.raises(InvalidOptionError, match=r"lora_modules is .* needs the tuned decoder"):
        LLM(checkpoints.tiny_cohere2(tmp_path), lora_modules=adapters)
    with pytest.raises(InvalidOptionError, match="RaggedEngine takes no LoRA"):
        RaggedEngine(tiny, lora_modules=adapters)
    for given in (["no-path"], ["a="], ["=b"], ["a=b", "a=c"], 7, {"a\n": "b"}):
        with pytest.raises(InvalidOptionError, match=r"lora_modules is .*; it must be"):
            LLM(tiny, lora_modules=given)
