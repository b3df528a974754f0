"""`ensemble_unary`, over HTTP /infer and unary gRPC."""

import asyncio
import json
import math
import queue
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.grpc.aio as aiogrpc
import tritonclient.http as httpclient
import tritonclient.http.aio as aiohttp
from tritonclient.utils import InferenceServerException

from tests.support.checkpoints import PIECES, piece_ids
from tests.support.triton import column, infer_inputs, scalar, wait_for

MODEL = "ensemble_unary"
COUNT = {"text_input": scalar(b"count", np.object_), "max_tokens": scalar(3, np.int32)}
ENDLESS = {"text_input": scalar(b"Once", np.object_), "ignore_eos": scalar(True, bool)}


def address(triton, protocol):
    return triton.url if "grpc" in protocol.__name__ else f"127.0.0.1:{triton.ports.http}"


def infer(triton, protocol, arrays, **options):
    with closing(protocol.InferenceServerClient(address(triton, protocol))) as client:
        return client.infer(MODEL, infer_inputs(protocol, arrays), **options)


@pytest.mark.parametrize("protocol", [grpcclient, httpclient])
def test_it_gives_the_ensembles_tensors(script, protocol):
    arrays = COUNT | {"return_log_probs": scalar(True, bool)}
    [expected] = script.grpc_responses(**arrays)
    result = infer(script, protocol, arrays)
    for output in expected.get_response().outputs:
        mine, theirs = result.as_numpy(output.name), expected.as_numpy(output.name)
        assert mine.size == theirs.size == 0 or mine.tolist() == theirs.tolist()
    result = infer(script, protocol, COUNT, outputs=[protocol.InferRequestedOutput("text_output")])
    assert (result.as_numpy("text_output")[0], result.as_numpy("output_ids")) == (
        b" one two three",
        None,
    )


def test_a_batch_is_one_response(script):
    arrays = {
        "text_input": column([b"x count", b"spaces"], np.object_),
        "max_tokens": column([3, 1], np.int32),
        "num_return_sequences": column([1, 2], np.int32),
        "return_prompt_log_probs": column([True, True], bool),
    }
    result = infer(script, grpcclient, arrays)
    assert result.as_numpy("text_output").tolist() == [b" one two three", b" Hello", b" Hello"]
    assert result.as_numpy("batch_index").tolist() == [[0, 1, 1]]
    assert result.as_numpy("sequence_index").tolist() == [[0, 0, 1]]
    assert result.as_numpy("num_input_tokens").tolist() == [[4, 2]]
    assert result.as_numpy("output_ids")[0, 1].tolist() == [*piece_ids("▁Hello"), -1, -1]
    assert (result.as_numpy("prompt_log_probs") < 0).tolist() == [[1, 1, 1], [1, 0, 0]]
    arrays["return_prompt_log_probs"] = arrays["return_log_probs"] = column([False, True], bool)
    result = infer(script, grpcclient, arrays)
    assert (result.as_numpy("prompt_log_probs") < 0).tolist() == [[0], [1]]
    assert result.as_numpy("output_log_probs").shape == (1, 3, 1)
    answer = script.generate(MODEL, text_input=["count", "spaces"], max_tokens=[1, 2])
    assert answer["text_output"] == [" one", " Hello "]


@pytest.mark.parametrize("protocol", [aiogrpc, aiohttp])
def test_hundreds_of_asyncio_calls_each_get_their_own_answer(script, protocol):
    async def run():
        async with protocol.InferenceServerClient(address(script, protocol)) as client:
            arrays = [COUNT | {"max_tokens": scalar(1 + i % 6, np.int32)} for i in range(200)]
            calls = [client.infer(MODEL, infer_inputs(protocol, each)) for each in arrays]
            return await asyncio.gather(*calls)

    counts = [len(result.as_numpy("text_output")[0].split()) for result in asyncio.run(run())]
    assert counts == [1 + i % 6 for i in range(200)]


def test_calls_batch_in_flight_a_short_one_overtakes_and_a_cancel_frees_them(smollm):
    ended = queue.Queue()
    with grpcclient.InferenceServerClient(smollm.url) as client:

        def start(count):
            inputs = infer_inputs(grpcclient, ENDLESS)
            note = lambda result, error: ended.put(error or result)  # noqa: E731
            return [client.async_infer(MODEL, inputs, note) for _ in range(count)]

        calls = start(4)
        wait_for(lambda: smollm.metric("requests_running") == 4)
        short = infer(smollm, httpclient, COUNT)
        assert short.as_numpy("num_output_tokens").item() == 3 and ended.empty()
        # More than Triton has threads for calls between models.
        calls += start(60)
        wait_for(lambda: smollm.metric("requests_waiting") >= 56, 5)
        for call in calls:
            call.cancel()
        wait_for(smollm.is_idle, 2)


@pytest.mark.parametrize(
    ("arrays", "status", "problem"),
    [
        ({"stream": scalar(True, bool)}, "INVALID_ARGUMENT", "stream is True; it must be false"),
        ({"top_k": scalar(-7, np.int32)}, "INVALID_ARGUMENT", "top_k is -7"),
        ({"text_input": scalar(b"\xff", np.object_)}, "INVALID_ARGUMENT", "text_input is b'"),
        (
            {
                "logit_bias": scalar(
                    json.dumps(dict.fromkeys(range(len(PIECES)), -math.inf)), np.object_
                )
            },
            "INTERNAL",
            "no token could be chosen",
        ),
    ],
)
def test_an_error_has_its_status(script, arrays, status, problem):
    with pytest.raises(InferenceServerException) as caught:
        infer(script, grpcclient, COUNT | arrays)
    assert caught.value.status() == f"StatusCode.{status}"
    assert caught.value.message().startswith(f"{status}: {problem}")


def test_a_mistaken_key_and_a_missing_prompt_are_named(script):
    for body, problem in (
        ({"text_input": "count", "max_token": 5}, "did you mean max_tokens?"),
        ({"top_k": 5}, "no prompt"),
    ):
        status, error = script.refusal(body, model=MODEL)
        assert status == 400 and problem in error
