"""Rolling, scored and very long prompts, through real Triton."""

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.long_prompts import LAYERS, WINDOW, measure, text_of, write_model
from headrace import LLM, SamplingParams
from headrace_client import Client, ClientError
from scripts.server import HEADRACE, launched
from tests.support.checkpoints import ROUNDING, SMOLLM, oracle


def test_a_request_may_roll_where_the_server_would_refuse(smollm):
    prompt = " ".join(f"{number} sheep," for number in range(200))
    status, error = smollm.refusal({"text_input": prompt, "max_tokens": 8})
    assert status == 400 and "the limit is 800" in error
    answer = smollm.generate(text_input=prompt, max_tokens=8, context_overflow="roll")
    [expected] = LLM(SMOLLM, max_model_len=800, context_overflow="roll").generate(
        prompt, SamplingParams(max_tokens=8)
    )
    assert answer["num_input_tokens"] > 1024
    assert (answer["output_ids"], answer["finish_reason"]) == (expected.token_ids, "length")
    status, error = smollm.refusal({"text_input": "a", "context_overflow": "wrap"})
    assert status == 400 and "context_overflow is 'wrap'" in error


def test_prompt_log_probabilities_come_once_and_only_on_request(smollm):
    prompt = "A water mill takes its power from a channel called a headrace. " * 4
    ids = AutoTokenizer.from_pretrained(SMOLLM)(prompt).input_ids
    logprobs = oracle(SMOLLM)(torch.tensor([ids])).logits[0].log_softmax(-1)
    first, *rest = smollm.client.stream(prompt, max_tokens=6, return_prompt_log_probs=True)
    expected = logprobs[range(len(ids) - 1), ids[1:]].tolist()
    assert first.prompt_logprobs == pytest.approx(expected, abs=ROUNDING)
    assert rest and not any(piece.prompt_logprobs for piece in rest)
    # Triton leaks for an output that is empty.
    assert [] not in smollm.generate(text_input=prompt, max_tokens=1).values()


def assert_follows_transformers(folder, text, answer, tolerance):
    ids = AutoTokenizer.from_pretrained(folder)(text).input_ids + answer.token_ids[:-1]
    with torch.inference_mode():
        logits = oracle(folder)(torch.tensor([ids]), logits_to_keep=4, use_cache=False).logits[0]
    assert answer.token_ids == logits.argmax(-1).tolist()
    assert answer.logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=tolerance)


@pytest.mark.slow
def test_131072_tokens_under_full_attention_beside_other_requests(tmp_path):
    folder, text = write_model(tmp_path, window=None), text_of(131_072)
    command = [HEADRACE, "serve", folder, "--kv-cache-tokens=140000"]
    with launched(command) as server, Client(f"127.0.0.1:{server.ports.grpc}") as client:
        with client.stream(text[::-1], max_tokens=1) as long:
            # Whole short requests pass while the long one has yet to give its token.
            for number in range(20):
                assert len(client.generate(f"short {number}", max_tokens=5).token_ids) == 5
            assert not long._call.done()
        answer = measure(server, text).answer
        with pytest.raises(ClientError, match=r"200000 tokens.* 140000 .*--kv-cache-tokens"):
            client.generate(text_of(200_000))
    assert answer.num_input_tokens == 131_072
    # transformers rounds its angles to float32, which shows this far out.
    assert_follows_transformers(folder, text, answer, tolerance=1e-2)


@pytest.mark.slow
def test_a_million_tokens_under_a_window_take_no_more_memory_than_their_ids(tmp_path):
    folder, text = write_model(tmp_path, WINDOW), text_of(1_000_000)
    with launched([HEADRACE, "serve", folder, "--max-num-seqs=4"]) as server:
        shorter, longer = measure(server, text_of(100_000)), measure(server, text)
    assert longer.answer.num_input_tokens == 1_000_000
    # A few copies of the ids, and their hashes. Keys and values would be 256 bytes a token.
    assert longer.engine_peak_bytes - shorter.engine_peak_bytes < 900_000 * 32
    # Nothing before these tokens can reach the last one.
    assert_follows_transformers(folder, text[-LAYERS * WINDOW :], longer.answer, tolerance=1e-3)
