"""The contract of NVIDIA's vLLM back end."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.grpc.aio as aioclient

from tests.support.checkpoints import piece_ids
from tests.support.triton import infer_inputs, wait_for, word_of_some

MODEL = "vllm_model"
EXTRAS = [
    "finish_reason",
    "cumulative_logprob",
    "logprobs",
    "num_input_tokens",
    "num_output_tokens",
]


def arrays(text, parameters=None, **flags):
    given = {"text_input": text, "sampling_parameters": parameters and json.dumps(parameters)}
    texts = {name: np.array([value.encode()], np.object_) for name, value in given.items() if value}
    return texts | {name: np.array([value], bool) for name, value in flags.items()}


def test_by_default_it_gives_text_alone_echoed_to_the_letter_and_16_tokens(script):
    [result] = script.grpc_responses(
        MODEL, **arrays("<user> count", {"ignore_eos": True, "seed": 1})
    )
    [output] = result.get_response().outputs
    assert (output.name, list(output.shape)) == ("text_output", [1])
    assert result.as_numpy("text_output")[0].startswith(b"<user> count one two")
    parameters = {"ignore_eos": True}
    answer = script.generate(
        MODEL, text_input="count", parameters=parameters, return_num_output_tokens=True
    )
    assert answer["num_output_tokens"] == 16


def test_every_output_with_numbers_sent_as_strings(script):
    parameters = {"max_tokens": "2", "temperature": "0", "logprobs": "2", "ignore_eos": "False"}
    flags = {f"return_{name}": True for name in EXTRAS}
    [result] = script.grpc_responses(
        MODEL, **arrays("count", parameters, exclude_input_in_output=True, **flags)
    )
    assert {o.name: (o.datatype, list(o.shape)) for o in result.get_response().outputs} == {
        "text_output": ("BYTES", [1]),
        "finish_reason": ("BYTES", [1]),
        "cumulative_logprob": ("FP32", [1]),
        "logprobs": ("BYTES", [1]),
        "num_input_tokens": ("UINT32", [1]),
        "num_output_tokens": ("UINT32", [1]),
    }
    names = ["text_output", "finish_reason", "num_input_tokens", "num_output_tokens"]
    assert [result.as_numpy(name)[0] for name in names] == [b" one two", b"length", 2, 2]
    first, second = json.loads(result.as_numpy("logprobs")[0])
    chosen = first[str(*piece_ids("▁one"))]
    assert (chosen["rank"], chosen["decoded_token"], len(first), len(second)) == (1, " one", 2, 2)


def test_request_parameters_serve_when_there_are_no_sampling_parameters(smollm):
    fields = {"temperature": 0.75, "top_p": 0.5, "seed": 4, "max_tokens": 8}
    expected = smollm.generate(text_input="Once upon", return_log_probs=True, **fields)
    answer = smollm.generate(
        MODEL, text_input="Once upon", parameters=fields, return_cumulative_logprob=True
    )
    assert answer["text_output"] == "Once upon" + expected["text_output"]
    assert answer["cumulative_logprob"] == expected["cum_log_probs"] < 0
    events = smollm.generate_stream(MODEL, text_input="Once upon", parameters=fields)
    assert "".join(event["text_output"] for event in events) == expected["text_output"]


def test_an_asyncio_stream_has_a_place_for_each_sequence_in_every_response(smollm):
    prompt = "Here is a list of things that I saw on my walk through the old town this morning:"
    fields = {"num_return_sequences": 4, "seed": 4, "temperature": 1.0, "max_tokens": 12}
    stop = word_of_some(smollm.client, prompt, **fields)
    parameters = {"n": 4, "seed": 4, "stop": stop, "max_tokens": 12}
    expected = smollm.client.generate_all(prompt, stop_words=[stop], **fields)

    async def requests():
        given = arrays(prompt, parameters, stream=True, return_finish_reason=True)
        yield {"model_name": MODEL, "inputs": infer_inputs(aioclient, given)}

    async def run():
        async with aioclient.InferenceServerClient(smollm.url) as client:
            return [error or result async for result, error in client.stream_infer(requests())]

    results = asyncio.run(run())
    texts = np.sum([result.as_numpy("text_output") for result in results], axis=0)
    assert [text.decode() for text in texts] == [each.text for each in expected]
    first, *_, last = (result.as_numpy("finish_reason").tolist() for result in results)
    assert first == [b"None"] * 4
    assert last == [each.finish_reason.encode() for each in expected] and len(set(last)) == 2


@pytest.mark.parametrize("name", ["structured_outputs", "guided_decoding"])
def test_structured_output(smollm, name):
    parameters = json.dumps({name: json.dumps({"choice": ["left", "right"]})})
    answer = smollm.generate(MODEL, text_input="Go ", sampling_parameters=parameters)
    assert answer["text_output"] in ("Go left", "Go right")


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ("[1]", "sampling_parameters is '[1]'"),
        ('{"max_token": 5}', "no sampling parameter 'max_token'; did you mean max_tokens?"),
        ('{"max_tokens": "many"}', "max_tokens is 'many'"),
        ('{"top_k": "1.5"}', "top_k is 1.5"),
        ('{"temperature": "NaN"}', "temperature is nan"),
        ('{"logit_bias": {"x": 1}}', "an id in logit_bias is 'x'"),
        ('{"lora_name": "mine"}', "lora_name is 'mine', but there is no such adapter"),
        ('{"best_of": 3, "n": 2}', "best_of is 3; it must be 2 or left out"),
        ('{"guided_decoding": {"structural_tag": "x"}}', "has the key 'structural_tag'"),
    ],
)
def test_a_bad_parameter_is_named(script, parameters, problem):
    body = {"text_input": "count", "sampling_parameters": parameters}
    status, error = script.refusal(body, model=MODEL)
    assert status == 400 and problem in error


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancel_frees_the_request(smollm, stream):
    given = arrays("Once", {"max_tokens": None, "ignore_eos": True}, stream=stream)
    with smollm.grpc_stream(MODEL, **given) as (client, _):
        wait_for(lambda: smollm.metric("requests_running") == 1)
        client.stop_stream(cancel_requests=True)
    wait_for(smollm.is_idle, 2)


def test_it_takes_what_tritons_openai_front_end_sends(script):
    guide = {"choice": ["no"], "json": None, "backend_was_auto": False, "disable_fallback": False}
    given = {"logprobs": False, "max_tokens": 5.0, "temperature": ".5", "guided_decoding": guide}
    [result] = script.grpc_responses(MODEL, **arrays("count", given, exclude_input_in_output=True))
    assert result.as_numpy("text_output")[0] == b"no"
