"""A cancel frees its sequence in any state, though Triton does not pass it through an ensemble."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

from headrace import LLM, SamplingParams
from tests.support.checkpoints import SMOLLM
from tests.support.triton import scalar, wait_for

# A second, a step, and the wait for the metrics to show it.
FREED_SECONDS = 2
ENDLESS = {"max_tokens": 700, "ignore_eos": True}


def words(count, seed):
    return "".join(random.Random(seed).choices([" cat", " dog", " sun", " tree"], k=count))


def start(triton, prompts, streaming):
    return [triton.client._start(text, ENDLESS | {"stream": streaming}) for text in prompts]


def cancel(streams):
    for stream in streams:
        stream.cancel()


@pytest.mark.parametrize("streaming", [False, True])
class TestGrpcCancel:
    def test_queued(self, smollm, streaming):
        seated = start(smollm, ["Once"] * 8, True)
        wait_for(lambda: smollm.metric("requests_running") == 8)
        queued = start(smollm, ["Twice"] * 20, streaming)
        wait_for(lambda: smollm.metric("requests_waiting") == 20)
        cancel(queued)
        wait_for(lambda: smollm.metric("requests_waiting") == 0, FREED_SECONDS)
        assert smollm.metric("requests_running") == 8
        cancel(seated)

    def test_decoding(self, smollm, streaming):
        before = smollm.metric("generated_tokens_total")
        streams = start(smollm, ["Once"] * 8, streaming)
        wait_for(lambda: smollm.metric("generated_tokens_total") > before + 40)
        cancel(streams)
        wait_for(smollm.is_idle, FREED_SECONDS)

    def test_preempted(self, smollm, streaming):
        before = smollm.metric("preemptions_total")
        streams = start(smollm, [words(110, f"{streaming} {i}") for i in range(8)], streaming)
        wait_for(lambda: smollm.metric("preemptions_total") > before)
        wait_for(lambda: smollm.metric("requests_waiting") > 0)
        cancel(streams)
        wait_for(smollm.is_idle, FREED_SECONDS)

    def test_mid_prefill_leaves_no_half_written_block(self, smollm, streaming):
        prompts = [words(780, f"{streaming} {i}") for i in range(6)]
        before = smollm.metric("generated_tokens_total")
        cut_short = 0
        for prompt in prompts:
            streams = start(smollm, [prompt], streaming)
            wait_for(lambda: smollm.metric("kv_blocks_used") > 0)
            cancel(streams)
            wait_for(smollm.is_idle, FREED_SECONDS)
            cut_short += smollm.metric("generated_tokens_total") == before
        assert cut_short > 0

        hits = smollm.metric("prefix_cache_hit_tokens_total")
        again = smollm.client.generate(prompts[-1], max_tokens=1, return_log_probs=True)
        assert smollm.metric("prefix_cache_hit_tokens_total") > hits
        [cold] = LLM(SMOLLM).generate(prompts[-1], SamplingParams(max_tokens=1, logprobs=0))
        assert again.logprobs == [cold.outputs[0].cumulative_logprob]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("model", ["ensemble", "engine"])
def test_tritonclients_own_cancel(smollm, model, streaming):
    prompt = {"text_input": scalar(b"Once", np.object_)}
    if model == "engine":
        prompt = {"input_ids": scalar(500, np.int32)}
    fields = {"ignore_eos": scalar(True, bool), "stream": scalar(streaming, bool)}
    with smollm.grpc_stream(model, **prompt, **fields) as (client, _):
        wait_for(lambda: smollm.metric("requests_running") == 1)
        client.stop_stream(cancel_requests=True)
    wait_for(smollm.is_idle, FREED_SECONDS)


def test_a_closed_generate_stream_stops_within_a_few_responses(smollm):
    with ExitStack() as connection:
        body = {"text_input": "Once", "stream": True, **ENDLESS}
        response = connection.enter_context(smollm.open("generate_stream", body))
        assert response.readline().startswith(b"data: ")
        before = smollm.metric("generated_tokens_total")
    wait_for(smollm.is_idle, FREED_SECONDS)
    assert smollm.metric("generated_tokens_total") - before < 100


@pytest.mark.parametrize("rounds", [5, pytest.param(30, marks=pytest.mark.slow)])
def test_cancels_that_race_with_endings_and_errors(script, rounds):
    rng = random.Random(0)
    for _ in range(rounds):
        fields = [
            {"max_tokens": rng.choice([-1, 1, 5, 500]), "ignore_eos": True} for _ in range(10)
        ]
        streams = [script.client.stream("count", **each) for each in fields]
        assert script.client.generate("spaces").text == " Hello  world!"
        cancel(streams)
