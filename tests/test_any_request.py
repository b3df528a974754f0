"""Any value in any field of a request is taken, or refused with our own error."""

import dataclasses
import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from headrace.engine.adapters.registry import AdapterRegistry
from headrace.engine.input_processor import InputProcessor
from headrace.errors import InvalidRequestError
from headrace.gateway.apis.chat import ChatBody, ChatJob
from headrace.gateway.apis.completions import CompletionBody, CompletionJob
from headrace.gateway.apis.messages import MessagesJob
from headrace.gateway.apis.messages_request import MessagesBody
from headrace.gateway.apis.response_store import ResponseStore
from headrace.gateway.apis.responses import ResponsesJob
from headrace.gateway.apis.responses_request import ResponsesBody
from headrace.gateway.bodies import json_object, parse
from headrace.gateway.errors import ApiError
from headrace.options import EngineOptions
from headrace.sampling_params import SamplingParams, StructuredOutputsParams
from headrace.triton_models.contracts.ensemble import read_prompt
from headrace.triton_models.contracts.tensors import GENERATION_INPUTS, VLLM
from headrace.triton_models.contracts.vllm import read_vllm_prompt

REQUESTS = 6000
WHOLE = [0, 1, 2, -1, 100, 2**31 - 1, -(2**31)]
REAL = [0.0, 0.5, 1.0, -2.5, 1e-45, 3e38, float("inf"), -float("inf"), float("nan")]
WORDS = ["", "f", "7", "-", ".", ".5", "²", "٣", "\0", "a\nb", "None", "True", "1e999", "roll"]
WORDS += ["json", "json_schema", "json_object", "choice", "regex", "required", "function"]
WORDS += ["9" * 5000, "[" * 5000, "[" * 300 + "]" * 300]
SCALARS = [None, True, False, *WHOLE, 2**64, 10**400, *REAL, *WORDS, "\ud800"]
STRUCTURES = [field.name for field in dataclasses.fields(StructuredOutputsParams)]
SAMPLING = [field.name for field in dataclasses.fields(SamplingParams)]
KEYS = [*STRUCTURES, "", "7", "-1", "²", "\ud800", "type", "name", "properties", "required", "$ref"]

SCHEMA = {"properties": {"a": {"properties": {"b": {"$ref": "#"}}}}, "required": ["a"], "$id": "x"}
CHAT = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
}
ALLOWED = {"mode": "required", "tools": [{"type": "function", "function": {"name": "f"}}]}
BODIES = [
    {"prompt": [[1, 2]], "logit_bias": {"7": 1}, "structured_outputs": {"choice": ["a"]}},
    {"prompt": "Hi", "stop": ["a"], "stream_options": {"include_usage": True}},
    CHAT | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
    CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    CHAT | {"guided_json": SCHEMA},
    CHAT | {"tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED}},
]
TEXT = {"type": "text", "text": "Hi"}
RESPONSE = {
    "input": [
        {"role": "user", "content": [TEXT]},
        {"type": "reasoning", "summary": [TEXT], "encrypted_content": "headrace:SGk="},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
    ],
    "tools": [
        {"type": "function", "name": "f", "parameters": SCHEMA},
        {
            "type": "namespace",
            "name": "n",
            "tools": [{"type": "custom", "name": "g", "format": {}}],
        },
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}]},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Hi"}}
MESSAGE = {
    "max_tokens": 1,
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
        {"role": "user", "content": [RESULT, DOCUMENT]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
}


def any_json(rng, depth=3):
    kind = rng.random() if depth else 1
    if kind < 0.15:
        return [any_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind < 0.35:
        return {rng.choice(KEYS): any_json(rng, depth - 1) for _ in range(rng.randrange(3))}
    return json.dumps(any_json(rng, depth - 1)) if kind < 0.45 else rng.choice(SCALARS)


def some_of(rng, names):
    return {name: any_json(rng) for name in rng.sample(names, rng.randint(1, 2))}


def spoiled(rng, value):
    """With one part, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return any_json(rng)
    changed = value.copy()
    at = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    changed[at] = spoiled(rng, value[at])
    return changed


def sampling_params(rng):
    SamplingParams(**some_of(rng, SAMPLING))


def structured_outputs(rng):
    StructuredOutputsParams(**some_of(rng, STRUCTURES))


def tensors(rng):
    """Triton has checked each tensor's type."""

    def value(datatype):
        if datatype == "STRING":
            return rng.choice([rng.choice(WORDS), json.dumps(any_json(rng))])
        by_type = {"BOOL": [True, False], "INT32": WHOLE, "UINT64": [0, 2**64 - 1], "FP32": REAL}
        return rng.choice(by_type[datatype])

    inputs = {"input_ids": [1]}
    if rng.random() < 0.3:
        inputs["guided_decoding_guide_type"] = rng.choice(["json_schema", "choice", "regex"])
        inputs["guided_decoding_guide"] = value("STRING")
    for spec in rng.sample([s for s in GENERATION_INPUTS if len(s.dims) == 1], rng.randint(1, 3)):
        values = [value(spec.datatype) for _ in range(3)]
        inputs[spec.name] = values[0] if spec.dims == (1,) else values[: rng.randrange(4)]
    read_prompt(
        inputs,
        InputProcessor(
            SimpleNamespace(vocab_size=100),
            None,
            None,
            None,
            None,
            AdapterRegistry(EngineOptions(), None, False),
        ),
        echo_prompt=False,
    )


def vllm_parameters(rng):
    given = some_of(rng, [*SAMPLING, "guided_decoding", "best_of", "length_penalty", *KEYS[-8:]])
    text = json.dumps(given if rng.random() < 0.9 else any_json(rng))
    inputs = {"input_ids": [1], "text_input": "Hi", "sampling_parameters": text}
    read_vllm_prompt({VLLM.prefix + name: value for name, value in inputs.items()}, {})


def gateway_body(rng):
    body = rng.choice(BODIES)
    kind, job = (CompletionBody, CompletionJob) if "prompt" in body else (ChatBody, ChatJob)
    read_spoiled(rng, body, kind, job)


def responses_body(rng):
    read_spoiled(rng, RESPONSE, ResponsesBody, lambda body: ResponsesJob(body, ResponseStore()))


def messages_body(rng):
    read_spoiled(rng, MESSAGE, MessagesBody, MessagesJob)


def read_spoiled(rng, body, kind, job):
    names = [*kind.model_fields, *kind.idle_values, *KEYS[-8:]]
    body = spoiled(rng, body) if rng.random() < 0.5 else body | some_of(rng, names)
    job(parse(kind, json_object(json.dumps(body).replace("Infinity", "1e999").encode())))


@pytest.mark.parametrize(
    ("read", "refusal"),
    [
        (sampling_params, InvalidRequestError),
        (structured_outputs, InvalidRequestError),
        (tensors, InvalidRequestError),
        (vllm_parameters, InvalidRequestError),
        (gateway_body, (ApiError, InvalidRequestError)),
        (responses_body, (ApiError, InvalidRequestError)),
        (messages_body, (ApiError, InvalidRequestError)),
    ],
)
def test_a_request_is_taken_or_refused_in_a_short_line(read, refusal):
    outcomes = Counter()
    for seed in range(REQUESTS):
        try:
            read(random.Random(seed))
            outcomes["taken"] += 1
        except refusal as error:
            message = str(error)
            assert len(message.encode()) < 3000, seed
            assert "\n" not in message, seed
            outcomes["refused"] += 1
    assert min(outcomes["taken"], outcomes["refused"]) > REQUESTS / 50
