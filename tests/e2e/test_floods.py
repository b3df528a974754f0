"""Bursts, floods and clients that leave: nothing piles up, and nobody waits behind them."""

import asyncio
import json
import re
import threading
from collections import Counter
from contextlib import ExitStack

import aiohttp
import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from headrace_client import wire
from tests.support import harsh
from tests.support.triton import posted, wait_for


def triton_figure(triton, name, model):
    return float(
        re.search(rf'^nv_{name}{{model="{model}".* (\S+)$', triton.metrics_text(), re.M)[1]
    )


def test_a_burst_is_refused_in_part_and_health_stays_200(narrow):
    async def burst():
        base = f"http://127.0.0.1:{narrow.ports.http}"
        async with aiohttp.ClientSession(base, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def status(path, body=None):
                async with session.request("POST" if body else "GET", path, data=body) as answer:
                    await answer.read()
                return path, answer.status

            asked = [status(harsh.GENERATE, harsh.generate_body(max_tokens=2)) for _ in range(2000)]
            for place in range(0, 2000, 200):
                asked.insert(place, status("/v2/health/ready"))
            return Counter(await asyncio.gather(*asked))

    statuses = asyncio.run(burst())
    assert statuses.keys() == {
        (harsh.GENERATE, 200),
        (harsh.GENERATE, 503),
        ("/v2/health/ready", 200),
    }


@pytest.mark.parametrize("model", ["ensemble", "ensemble_unary"])
def test_a_flood_over_grpc_waits_in_no_queue_without_bound(narrow, model):
    count, endings, depths = 6000, Counter(), []
    with grpc.insecure_channel(narrow.url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        metadata = stub.ModelMetadata(wire.metadata_request(model))
        raw = wire.infer_request(metadata, "count", {"max_tokens": 2}).SerializeToString()
        call = channel.stream_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

        def flood():
            for response in call(iter([raw] * count)):
                error = wire.first_error([response])
                endings[error.code if error else "answered"] += 1

        flooding = threading.Thread(target=flood)
        flooding.start()
        while flooding.is_alive():
            steps = (model, "tokenizer", "engine", "detokenizer")
            depths += [triton_figure(narrow, "inference_pending_request_count", m) for m in steps]
            assert narrow.health() == 200
    assert endings.keys() == {"answered", "overloaded"} and endings.total() == count
    assert max(depths) < 600


def test_requests_that_arrive_during_the_tokenizers_work_need_no_later_one_to_move(narrow):
    """The tokenizer sends itself one, which Triton counts."""

    def has_sent_one():
        before = triton_figure(narrow, "inference_request_success", "tokenizer")
        for stream in [narrow.client.stream("count", max_tokens=1) for _ in range(4)]:
            assert len(list(stream)) == 1
        return triton_figure(narrow, "inference_request_success", "tokenizer") > before + 4

    wait_for(has_sent_one)


def test_long_prompts_whose_clients_left_are_not_tokenized(smollm):
    def tokenized():
        return triton_figure(smollm, "inference_request_success", "engine")

    before, text = tokenized(), "lorem ipsum 1 " * 34_000
    with ExitStack() as clients:
        for _ in range(10):
            clients.enter_context(posted(smollm, "http", harsh.GENERATE, {"text_input": text}))
            clients.enter_context(posted(smollm, "openai", "/v1/completions", {"prompt": text}))
        wait_for(lambda: tokenized() > before)
    # It is as long as theirs, so it has its turn after all of them.
    status, message = smollm.refusal({"text_input": text + "a"})
    assert status == 400 and "the prompt has" in message
    assert tokenized() - before < 15


@pytest.mark.parametrize("route", ["http", "grpc"])
def test_nobody_waits_for_the_grammars_of_clients_that_left(smollm, route):
    cancelled = smollm.metric("requests_cancelled_total")
    prompts = smollm.metric("prompt_tokens_total")
    arrived = triton_figure(smollm, "inference_request_success", "engine")
    with ExitStack() as clients:
        for seed in range(18):
            guide = {"guided_decoding_guide_type": "json_schema"}
            guide["guided_decoding_guide"] = harsh.many_patterns(f"{route}{seed}")
            clients.enter_context(
                posted(smollm, "http", harsh.GENERATE, {"text_input": "Once", **guide})
                if route == "http"
                else smollm.client.stream("Once", **guide)
            )
        wait_for(
            lambda: triton_figure(smollm, "inference_request_success", "engine") >= arrived + 18
        )
        biases = json.dumps(dict.fromkeys(range(600), 1))
        assert smollm.generate(text_input="Once", logit_bias=biases, max_tokens=1)
    wait_for(lambda: smollm.metric("requests_cancelled_total") >= cancelled + 9)
    # Each prompt is one token, which counts once its grammar is compiled.
    assert smollm.metric("prompt_tokens_total") - prompts < 9
