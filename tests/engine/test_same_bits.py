"""A request's tokens and log probabilities depend on nothing but the request."""

import itertools

import pytest

from headrace import LLM, SamplingParams
from headrace.ops.cpu.backend import instruction_sets
from tests.support.checkpoints import (
    LLAMA_VARIANTS,
    MIXTURES,
    OTHER_BLOCKS,
    SMOLLM,
    tiny_gpt2,
    tiny_llama,
)
from tests.support.engines import assert_idle, random_prompt, stats
from tests.support.processor import needs_bfloat16

PROMPT = random_prompt(75)
PARAMS = SamplingParams(
    max_tokens=40,
    logprobs=5,
    temperature=0.9,
    top_p=0.95,
    seed=7,
    repetition_penalty=1.1,
    frequency_penalty=0.2,
    ignore_eos=True,
)
OTHERS = [random_prompt(length) for length in (1, 9, 30, 64, 41, 3, 17)]
WRITERS = {
    each.__name__[5:]: each
    for each in (tiny_llama, tiny_gpt2, *MIXTURES, *LLAMA_VARIANTS, *OTHER_BLOCKS)
}
CASES = [
    (model, isa, quantization, "auto")
    for model, quantization in itertools.product(("llama", "gpt2"), ("none", "int8", "int4"))
    for isa in instruction_sets()
]
CASES += [(model, "auto", "none", "auto") for model in (*list(WRITERS)[2:], SMOLLM)]
CASES += [("qwen2_moe", "auto", "int8", "auto"), ("granite_moe", "portable", "int4", "auto")]
CASES += [
    ("llama", isa, "none", "float32")
    for isa in ("auto", "avx2")
    if isa in ("auto", *instruction_sets())
]
CASES += [("llama", "portable", "none", "float16"), ("granite_moe", "auto", "none", "float32")]
CASES += [
    pytest.param((model, "auto", "none", "bfloat16"), marks=needs_bfloat16)
    for model in ("llama", "mixtral")
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def engine(request, tmp_path_factory):
    model, isa, quantization, dtype = request.param
    if model != SMOLLM:
        model = WRITERS[model](tmp_path_factory.mktemp(model))
    kind = {"cpu_isa": isa, "quantization": quantization, "dtype": dtype}
    return lambda **options: LLM(model, **kind, **options)


@pytest.fixture(scope="module")
def alone(engine):
    [result] = engine(enable_prefix_caching=False).generate([PROMPT], PARAMS)
    assert len(set(result.token_ids)) > 5
    return result


def test_in_a_batch(engine, alone):
    assert engine().generate([*OTHERS[:3], PROMPT, *OTHERS[3:]], PARAMS)[3] == alone


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_at_any_chunk_size(engine, alone, chunk):
    assert engine(max_num_batched_tokens=chunk).generate([OTHERS[1], PROMPT], PARAMS)[1] == alone


@pytest.mark.parametrize("threads", [1, 5])
def test_on_any_number_of_threads(engine, alone, threads):
    assert engine(num_threads=threads).generate([PROMPT], PARAMS) == [alone]


def test_after_a_prefix_hit(engine, alone):
    llm = engine()
    llm.generate([PROMPT[:50] + OTHERS[1]], SamplingParams(max_tokens=1))
    assert llm.generate([PROMPT], PARAMS) == [alone]
    assert stats(llm).prefix_cache_hit_tokens == 48


@pytest.mark.parametrize("caching", [False, True])
def test_after_preemption(engine, alone, caching):
    # Both prompts fit, but not their outputs; the younger one gives way.
    llm = engine(kv_cache_tokens=160, enable_prefix_caching=caching, max_num_batched_tokens=50)
    assert llm.generate([OTHERS[3], PROMPT], PARAMS)[1] == alone
    assert stats(llm).preemptions > 0
    assert_idle(llm)
