"""In-flight batching, the prefix cache and preemption, seen from outside."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace import LLM, SamplingParams
from headrace.step import BLOCK_TOKENS
from tests.e2e.conftest import served
from tests.support.checkpoints import SMOLLM, sentencepiece_tokenizer
from tests.support.engines import random_prompt


@pytest.fixture(scope="module")
def uncached():
    return LLM(SMOLLM, enable_prefix_caching=False)


def logprobs_of(result):
    return [next(iter(entry.values())).logprob for entry in result.logprobs]


def test_a_short_request_joins_and_leaves_while_a_long_one_runs(smollm):
    with smollm.client.stream("Once upon", max_tokens=700, ignore_eos=True) as long:
        next(iter(long))
        assert smollm.client.generate("The capital of France is", max_tokens=1).text == " Paris"
        assert smollm.metric("requests_running") == 1
        assert smollm.metric("kv_blocks_used") > 0


@pytest.mark.parametrize("length", [BLOCK_TOKENS + d for d in (-1, 0, 1, BLOCK_TOKENS)])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_repeated_prompt_is_a_counted_hit_and_changes_no_bit(smollm, uncached, length, at_once):
    prompt = random_prompt(length, at_once, vocab=40000)
    [expected] = uncached.generate(
        [prompt], SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True)
    )
    fields = {"input_ids": prompt, "max_tokens": 4, "return_log_probs": True, "ignore_eos": True}
    before = smollm.metric("prefix_cache_hit_tokens_total")
    with ThreadPoolExecutor(2 if at_once else 1) as pool:
        answers = list(pool.map(lambda _: smollm.generate("engine", **fields), range(2)))
    assert [answer["output_log_probs"] for answer in answers] == [logprobs_of(expected)] * 2
    hits = smollm.metric("prefix_cache_hit_tokens_total") - before
    assert hits == (BLOCK_TOKENS if length > BLOCK_TOKENS else 0)


def test_eight_long_requests_in_a_pool_that_holds_two(tiny, tmp_path):
    folder = sentencepiece_tokenizer(shutil.copytree(tiny, tmp_path / "model"))
    prompts = [f"story number {number}" for number in range(8)]
    params = SamplingParams(max_tokens=450, temperature=1.0, seed=9, logprobs=0)
    expected = LLM(folder).generate(prompts, params)
    fields = {"max_tokens": 450, "temperature": 1.0, "seed": 9, "return_log_probs": True}
    with served(folder, "--kv-cache-tokens=960", "--max-num-batched-tokens=24") as triton:
        streams = [triton.client.stream(prompt, **fields) for prompt in prompts]
        for stream, solo in zip(streams, expected, strict=True):
            pieces = list(stream)
            assert [token for piece in pieces for token in piece.token_ids] == solo.token_ids
            assert [value for piece in pieces for value in piece.logprobs] == logprobs_of(solo)
            assert "".join(piece.text for piece in pieces) == solo.text
        assert triton.metric("preemptions_total") > 0
        triton.assert_healthy()


def test_under_load_tokens_bypass_the_ensemble_and_no_text_is_lost(script):
    def detokenizer_requests():
        pattern = r'^nv_inference_request_success{model="detokenizer".*} (\S+)$'
        return float(re.search(pattern, script.metrics_text(), re.M)[1])

    before = detokenizer_requests()
    streams = [script.client.stream("spaces", max_tokens=205, ignore_eos=True) for _ in range(16)]
    texts = [[piece.text for piece in stream] for stream in streams]
    assert {"".join(each) for each in texts} == {" Hello  world!" + " after more" * 100}
    assert len(streams) <= detokenizer_requests() - before < sum(map(len, texts)) / 2
