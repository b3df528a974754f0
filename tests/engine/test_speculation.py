"""Drafts change how many steps a request takes, and nothing else."""

from array import array

import pytest
import torch

from headrace import LLM, InvalidOptionError, SamplingParams
from headrace.engine.speculation.drafter import Guess
from headrace.engine.speculation.ngram import NgramDrafter
from headrace.scheduling.costs import StepCosts
from headrace.scheduling.sequence import Sequence
from tests.support.checkpoints import (
    SMOLLM,
    edit_tensors,
    tiny_deepseek,
    tiny_gemma3,
    tiny_gemma4,
    tiny_gpt2,
    tiny_gpt_oss,
    tiny_llama,
    tiny_mistral,
    tiny_qwen3_5,
)
from tests.support.engines import assert_idle, random_prompt, stats

FEW_TOKENS = dict.fromkeys((20, 21, 22), 9.0)
PARAMS = [
    SamplingParams(max_tokens=70, logprobs=2, logit_bias=FEW_TOKENS),
    SamplingParams(max_tokens=61, logprobs=0, temperature=0.6, seed=3, n=2, logit_bias=FEW_TOKENS),
    SamplingParams(
        logprobs=0, frequency_penalty=0.3, min_tokens=30, stop_token_ids=range(100, 120)
    ),
    SamplingParams(logit_bias=FEW_TOKENS, prompt_logprobs=0),
    SamplingParams(max_tokens=90),
]
PROMPTS = [random_prompt(length) for length in (5, 33, 16, 60, 9)]


@pytest.fixture(autouse=True)
def costs_of_a_large_model(monkeypatch):
    """A step on a tiny model is too quick for drafts to pay. Here a token is 5% of a step."""
    monkeypatch.setattr(StepCosts, "seconds", lambda self, work: 10 * work.steps + work.tokens / 2)


def slightly_changed(tensors):
    torch.manual_seed(0)
    return {name: each * (1 + 0.005 * torch.randn_like(each)) for name, each in tensors.items()}


@pytest.mark.parametrize("drafter", ["ngram", "model"])
@pytest.mark.parametrize(
    ("write", "options"),
    [
        (tiny_llama, {"max_model_len": 128, "kv_cache_tokens": 176, "max_num_batched_tokens": 19}),
        (tiny_llama, {"max_model_len": 128, "quantization": "int4"}),
        (lambda folder: tiny_gpt2(folder, n_positions=128), {}),
        (tiny_mistral, {"max_model_len": 200, "max_num_batched_tokens": 9}),
        (tiny_gemma3, {"max_model_len": 200}),
        (
            tiny_qwen3_5,
            {"max_model_len": 128, "kv_cache_tokens": 176, "max_num_batched_tokens": 19},
        ),
        (tiny_gemma4, {"max_model_len": 200}),
        (tiny_gpt_oss, {"max_model_len": 200}),
        (tiny_deepseek, {"max_model_len": 200}),
    ],
    ids=[
        "preempted",
        "int4",
        "learned positions",
        "window",
        "two groups",
        "states",
        "shared caches",
        "sinks",
        "latents",
    ],
)
def test_output_is_the_same_to_the_bit(tmp_path, write, options, drafter):
    folder = write(tmp_path / "target")
    if drafter == "model":
        drafter = edit_tensors(write(tmp_path / "draft"), slightly_changed)
    llm = LLM(folder, speculative=drafter, **options)
    expected = LLM(folder, **options).generate(PROMPTS, PARAMS)
    for _ in range(2):  # the second time from blocks that drafts have been through
        assert llm.generate(PROMPTS, PARAMS) == expected
    counts = stats(llm)
    assert 30 < counts.accepted_draft_tokens < counts.draft_tokens
    assert counts.prefix_cache_hit_tokens > 0
    assert (counts.preemptions > 0) == ("kv_cache_tokens" in options)
    assert_idle(llm)


@pytest.mark.parametrize("write", [tiny_llama, tiny_mistral, tiny_gemma3, tiny_qwen3_5])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, write):
    llm = LLM(write(tmp_path), speculative=tmp_path, max_num_batched_tokens=24)
    params = [SamplingParams(max_tokens=150, temperature=each, seed=1) for each in (0, 1)]
    llm.generate([random_prompt(70), random_prompt(9)], params)
    assert stats(llm).accepted_draft_tokens == stats(llm).draft_tokens > 150


def test_a_rolling_sequence_takes_drafts(tiny):
    params = SamplingParams(max_tokens=300, logprobs=0, logit_bias=FEW_TOKENS)
    options = {"max_model_len": 40, "context_overflow": "roll", "max_num_batched_tokens": 8}
    llm = LLM(tiny, speculative="ngram", **options)
    assert llm.generate([[5]], params) == LLM(tiny, **options).generate([[5]], params)
    assert stats(llm).accepted_draft_tokens > 40


def test_a_stop_string_inside_accepted_drafts_ends_the_sequence_there(scripted):
    llm = LLM(scripted, speculative="ngram")
    prompt = "count one two three four five six count one"
    [result] = llm.generate(prompt, SamplingParams(stop="four"))
    assert (result.text, len(result.token_ids)) == (" two three ", 3)
    assert stats(llm).accepted_draft_tokens >= 3


def test_it_backs_off_when_drafts_are_refused_or_the_batch_is_full(tiny, tmp_path):
    params = SamplingParams(max_tokens=300)
    negated = edit_tensors(tiny_llama(tmp_path), lambda all: {n: -t for n, t in all.items()})
    poor, good = LLM(tiny, speculative=negated), LLM(tiny, speculative=tiny, max_num_seqs=400)
    for llm in (poor, good):
        llm.generate([[5]], params)
    assert 0 < stats(poor).draft_tokens < 100 and stats(good).accepted_draft_tokens > 200
    assert not good.engine.speculator.drafter.parts.kv.pools[0].used
    before = stats(good).draft_tokens
    good.generate([[10 + number % 300] for number in range(400)], SamplingParams(max_tokens=5))
    assert stats(good).draft_tokens == before


def test_a_draft_model_catches_up_on_a_prompt_within_the_pace(tiny, monkeypatch):
    llm, sizes = LLM(tiny, speculative=tiny, target_itl_ms=60_000), []
    runner = llm.engine.speculator.drafter.parts.runner
    logits = runner.logits
    monkeypatch.setattr(
        runner, "logits", lambda plan: sizes.append(plan.lengths[0]) or logits(plan)
    )
    llm.generate([random_prompt(300)], SamplingParams(max_tokens=60))
    assert max(sizes) == 30 and stats(llm).accepted_draft_tokens > 0


def test_a_draft_model_with_another_vocabulary_is_refused(scripted):
    with pytest.raises(
        InvalidOptionError,
        match="135M-Instruct', which cannot draft: its vocabulary is not the model's",
    ):
        LLM(scripted, speculative=SMOLLM)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4], None),
        ([1, 2, 7, 1, 2, 8, 1, 2], Guess(8, 0.3)),
        ([5, 1, 2, 7, 1, 2, 8, 5, 1, 2], Guess(7, 0.5)),
        ([9, 9, 9], Guess(9, 0.3)),
        # The bytes of 1, 2 also lie across the first three tokens.
        ([1 << 8, 2 << 8, 0, 1, 2], None),
    ],
)
def test_lookup_takes_the_latest_of_the_longest_matches(tokens, expected):
    sequence = Sequence(array("i", tokens[:-1]))
    assert NgramDrafter().guess({sequence: tokens[-1:]}).get(sequence) == expected
