"""Whole models on the kernels, against transformers and against the engine on the CPU."""

import pytest
import torch

from headrace import RaggedEngine, SamplingParams, StructuredOutputsParams
from headrace.scheduling.costs import StepCosts
from tests.support import checkpoints
from tests.support.checkpoints import PIECES, oracle, tiny_llama, tiny_model
from tests.support.cuda import DTYPES, assert_same_answers, cpu_llm, cuda_llm, graph_replays
from tests.support.engines import assert_idle, chosen, random_prompt, stats

pytestmark = [pytest.mark.triton_kernels, pytest.mark.usefixtures("on_kernels")]
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
FAMILIES = {
    "llama": tiny_llama,
    "mistral": lambda folder: checkpoints.tiny_mistral(folder, sliding_window=9),
    "qwen2": lambda folder: tiny_model(folder, "qwen2", **LATE_WINDOW),
    "qwen3": lambda folder: tiny_model(folder, "qwen3"),
    "gemma3": checkpoints.tiny_gemma3,
    "gpt2": checkpoints.tiny_gpt2,
    "internlm2": lambda folder: tiny_llama(folder, head_dim=12),
    "on transformers' modules": checkpoints.tiny_cohere2,
    **{each.__name__: each for each in checkpoints.MIXTURES + checkpoints.LLAMA_VARIANTS},
    **{each.__name__: each for each in checkpoints.OTHER_BLOCKS},
}


def expected_logprobs(folder, prompt, token_ids):
    with torch.no_grad():
        logits = oracle(folder)(torch.tensor([prompt + token_ids])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)


# Between them, these use the common ops in every way. The op cases have the rest.
QUICK = ("gemma3", "gpt2", "tiny_qwen2_moe", "tiny_phi4")


@pytest.mark.parametrize(
    "family", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in FAMILIES]
)
def test_each_family_generates_transformers_tokens(family, tmp_path):
    served = folder = FAMILIES[family](tmp_path / "model")
    if family == "internlm2":
        served = checkpoints.as_internlm2(folder, tmp_path / "rearranged")
    llm = cuda_llm(served, max_num_batched_tokens=28, enforce_eager=True, max_model_len=30)
    prompts = [random_prompt(26), random_prompt(2)]
    results = llm.generate(prompts, SamplingParams(max_tokens=3, logprobs=0))
    for prompt, result in zip(prompts, results, strict=True):
        best = expected_logprobs(folder, prompt, result.token_ids).max(-1)
        assert result.token_ids == best.indices.tolist()
        assert chosen(result.logprobs) == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("write", [tiny_llama, checkpoints.tiny_mixtral, checkpoints.tiny_cohere2])
def test_sixteen_bits_stay_close(tmp_path, write, dtype):
    llm, prompt = (
        cuda_llm(write(tmp_path, intermediate_size=104), dtype=str(dtype)[6:]),
        random_prompt(6),
    )
    [result] = llm.generate([prompt], SamplingParams(max_tokens=4, logprobs=0))
    expected = expected_logprobs(tmp_path, prompt, result.token_ids)[range(4), result.token_ids]
    tolerance = 0.02 if dtype == torch.float16 else 0.2
    assert chosen(result.logprobs) == pytest.approx(expected.tolist(), abs=tolerance)


def test_every_sampling_field_and_a_grammar(tmp_path):
    folder = checkpoints.sentencepiece_tokenizer(tiny_llama(tmp_path, vocab_size=len(PIECES) + 9))
    cpu, prompt = cpu_llm(folder), [20, 30, 40]
    usual = cpu.generate([prompt], SamplingParams(max_tokens=4))[0].token_ids
    liked = dict.fromkeys(checkpoints.piece_ids("▁one", "▁two", "▁three"), 30.0)
    fields = [
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 1, "n": 2},
        {"logprobs": 3, "prompt_logprobs": 2, "logit_bias": {usual[0]: -torch.inf}},
        {"logit_bias": liked, "presence_penalty": 9, "frequency_penalty": 9},
        {"logit_bias": liked, "repetition_penalty": 5},
        {"logit_bias": liked, "bad_words": ["one", "two two", "three three"]},
        {"min_tokens": 2, "stop_token_ids": usual[:1]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-c]{2}[0-9]")},
    ]
    params = [SamplingParams(max_tokens=4, **each) for each in fields]
    llm = cuda_llm(folder, max_num_batched_tokens=8, max_num_seqs=8)
    results = llm.generate([prompt] * len(params), params)
    assert_same_answers(results, cpu.generate([prompt] * len(params), params))
    assert usual not in [result.token_ids for result in results]
    assert graph_replays(llm) > 4


def test_padding_in_a_graph_leaves_the_experts_right(tmp_path):
    llm, prompts = cuda_llm(checkpoints.tiny_granite_moe(tmp_path)), [[5], [6], [7]]
    params = SamplingParams(max_tokens=2, logprobs=0)
    assert_same_answers(llm.generate(prompts, params), cpu_llm(tmp_path).generate(prompts, params))
    assert graph_replays(llm) > 1


def test_a_sequence_rolls(tiny):
    options, prompt = {"max_model_len": 12, "context_overflow": "roll"}, random_prompt(10)
    params = SamplingParams(max_tokens=9, logprobs=0)
    expected = cpu_llm(tiny, **options).generate([prompt], params)
    assert_same_answers(cuda_llm(tiny, **options).generate([prompt], params), expected)
    assert chosen(expected[0].logprobs) != chosen(
        cpu_llm(tiny).generate([prompt], params)[0].logprobs
    )


def test_dynamic_ntk_stretches_each_sequence_by_its_own_prompt(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    folder = tiny_llama(tmp_path, rope_parameters=rope, max_position_embeddings=4)
    prompts, params = [random_prompt(9), random_prompt(3)], SamplingParams(max_tokens=2, logprobs=0)
    expected = cpu_llm(folder).generate(prompts, params)
    assert_same_answers(cuda_llm(folder).generate(prompts, params), expected)


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts(tiny, monkeypatch, drafter):
    monkeypatch.setattr(StepCosts, "seconds", lambda self, work: 10 * work.steps + work.tokens / 2)
    llm = cuda_llm(tiny, speculative=tiny if drafter == "model" else drafter)
    repeating = {20: 30.0} if drafter == "ngram" else {}
    # With a processor each draft is sampled in turn, and with none all at once.
    params = SamplingParams(max_tokens=9, logprobs=1, logit_bias=repeating, temperature=1, seed=0)
    assert_same_answers(
        llm.generate([[20] * 3], params), cpu_llm(tiny).generate([[20] * 3], params)
    )
    assert stats(llm).accepted_draft_tokens >= 3
    assert_idle(llm)


def test_the_ragged_engine_gives_logits_on_the_device(tiny):
    small = {"max_num_batched_tokens": 4, "kv_cache_tokens": 64}
    ours, cpu = (
        RaggedEngine(tiny, device="cuda", dtype="float32", **small),
        RaggedEngine(tiny, dtype="float32"),
    )
    steps = [([0, 1], [[5, 6], [7]]), ([1], [[8, 9]])]
    results = [ours.put(*step) for step in steps]  # the second must leave the first as it is
    for result, step in zip(results, steps, strict=True):
        assert result.is_cuda == torch.cuda.is_available()
        torch.testing.assert_close(result.cpu(), cpu.put(*step), atol=1e-3, rtol=0)
