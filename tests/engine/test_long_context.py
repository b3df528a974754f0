"""Windows, rolling and prompt log probabilities."""

import pytest
import torch

from benchmarks import rolling
from headrace import LLM, InvalidOptionError, InvalidRequestError, SamplingParams
from tests.support.checkpoints import (
    oracle,
    tiny_deepseek,
    tiny_gemma3,
    tiny_gemma4,
    tiny_gpt2,
    tiny_gpt_oss,
    tiny_llama,
    tiny_mistral,
)
from tests.support.engines import assert_idle, chosen, random_prompt, stats

ROLL = SamplingParams(max_tokens=150, logprobs=0, prompt_logprobs=0, context_overflow="roll")


@pytest.mark.parametrize("write", [tiny_mistral, tiny_gemma3])
def test_a_window_matches_transformers_chunked_with_the_cache_cold_and_warm(write, tmp_path):
    folder, prompt = write(tmp_path), random_prompt(150)
    llm, params = (
        LLM(folder, dtype="float32", max_num_batched_tokens=29),
        SamplingParams(max_tokens=40, logprobs=0),
    )
    [cold], [warm] = (llm.generate([prompt], params) for _ in range(2))
    assert warm == cold and stats(llm).prefix_cache_hit_tokens == 144
    logits = oracle(folder)(torch.tensor([prompt + cold.token_ids[:-1]])).logits[0, 149:]
    assert cold.token_ids == logits.argmax(-1).tolist()
    assert chosen(cold.logprobs) == pytest.approx(
        logits.log_softmax(-1).amax(-1).tolist(), abs=1e-3
    )
    assert_idle(llm)


def test_a_windowed_model_takes_a_prompt_larger_than_its_cache(tmp_path):
    folder, prompt, params = tiny_mistral(tmp_path), random_prompt(400), SamplingParams(logprobs=0)
    small = LLM(folder, kv_cache_tokens=64)
    assert small.generate([prompt], params) == LLM(folder).generate([prompt], params)
    assert stats(small).kv_blocks_capacity == 4


@pytest.mark.parametrize("write", [tiny_llama, tiny_deepseek])
def test_rolling_keeps_the_sinks_and_the_newest_tokens(tmp_path, write):
    """With one layer, keys do not depend on context, so a rolled cache equals a shortened text."""
    folder, prompt = write(tmp_path, num_hidden_layers=1), random_prompt(700)
    [result] = LLM(folder, dtype="float32", max_model_len=50).generate([prompt], ROLL)
    tokens = prompt + result.token_ids
    contexts = [tokens[:4] + tokens[end - 46 : end] for end in range(50, len(tokens))]
    logprobs = oracle(folder)(torch.tensor(contexts)).logits[:, -1].log_softmax(-1)
    expected = logprobs[range(len(contexts)), tokens[50:]].tolist()
    assert chosen(result.prompt_logprobs[50:] + result.logprobs) == pytest.approx(
        expected, abs=1e-3
    )
    assert result.finish_reason == "length"


@pytest.mark.parametrize(
    "write", [tiny_llama, tiny_mistral, tiny_gemma3, tiny_gemma4, tiny_gpt_oss, tiny_deepseek]
)
def test_rolled_output_depends_on_no_chunk_size_or_neighbour(write, tmp_path):
    folder, prompts = write(tmp_path), [random_prompt(length) for length in (300, 20, 70)]
    alone = [LLM(folder, max_model_len=64).generate([prompt], ROLL)[0] for prompt in prompts]
    for chunk in (1, 7, 100):
        llm = LLM(folder, max_model_len=64, max_num_batched_tokens=chunk, kv_cache_tokens=224)
        assert llm.generate(prompts, ROLL) == alone
        assert_idle(llm)


def test_a_rolling_sequence_holds_its_window_and_a_chunk_at_most(tiny):
    llm = LLM(tiny, max_model_len=64, max_num_batched_tokens=32, context_overflow="roll")
    llm.engine.add(llm.input_processor.prepare(random_prompt(2000), SamplingParams(max_tokens=600)))
    held = []
    while llm.engine.requests:
        llm.engine.step()
        held.append(stats(llm).kv_blocks_used)
    assert len(held) > 600 and max(held) <= (64 + 32) // 16 + 2


def test_what_cannot_roll_says_why(tiny, tmp_path):
    folder = tiny_gpt2(tmp_path)
    with pytest.raises(InvalidOptionError, match="'roll', but this model has learned positions"):
        LLM(folder, context_overflow="roll")
    with pytest.raises(InvalidRequestError, match="'roll', but this model has learned positions"):
        LLM(folder).generate([[5]], ROLL)
    with pytest.raises(InvalidRequestError, match=r"'roll', which needs a KV cache .* holds 64"):
        LLM(tiny, kv_cache_tokens=64).generate([[5]], ROLL)
    with pytest.raises(InvalidRequestError, match="the limit is 64"):
        LLM(tiny, max_model_len=64, context_overflow="roll").generate(
            [random_prompt(64)], SamplingParams(context_overflow="error")
        )


@pytest.mark.parametrize("chunk", [5, 512])
def test_prompt_logprobs_match_transformers_though_the_prompt_is_cached(tiny, chunk):
    llm, prompt = LLM(tiny, dtype="float32", max_num_batched_tokens=chunk), random_prompt(300)
    assert llm.generate([prompt], SamplingParams(max_tokens=1))[0].prompt_logprobs is None
    [result] = llm.generate([prompt], SamplingParams(max_tokens=2, prompt_logprobs=2, n=2))
    logprobs = oracle(tiny)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    for token, entry, row in zip(prompt[1:], result.prompt_logprobs[1:], logprobs, strict=True):
        assert set(entry) == {token, *row.topk(2).indices.tolist()}
        assert entry[token].logprob == pytest.approx(row[token].item(), abs=1e-3)


@pytest.mark.slow
def test_rolled_perplexity_is_that_of_recomputed_windows_even_past_the_trained_length():
    assert rolling.RANGES[-1].start > 8192
    for rolled, recomputed in rolling.perplexities(rolling.RANGES):
        print(f"rolled {rolled:.2f}, recomputed {recomputed:.2f}")
        assert rolled < 1.05 * recomputed < 30
