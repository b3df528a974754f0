"""`--api-key` on every port, and `headrace gateway`."""

import os
import signal
import subprocess

import openai
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from headrace_client import Client, ClientError
from scripts.server import HEADRACE, Ports, launched
from tests.e2e.conftest import API_KEY
from tests.e2e.test_unary import COUNT
from tests.support.triton import Triton, infer_inputs, wait_for

BODY = {"text_input": "wide", "max_tokens": 1}
GUARDED = [
    ("openai", "/v1/models", None),
    ("openai", "/v1/models/ensemble", None),
    ("openai", "/v1/completions", {"prompt": "wide"}),
    ("openai", "/v1/chat/completions", {"messages": [{"role": "user", "content": "wide"}]}),
    ("openai", "/metrics", None),
    ("http", "/v2/models/ensemble/generate", BODY),
    ("http", "/v2/models/ensemble/generate_stream", BODY),
    ("http", "/v2/models/vllm_model/generate", BODY),
    ("http", "/v2/models/ensemble_unary/generate", BODY),
    ("http", "/v2/models/ensemble", None),
    ("http", "/v2/models/engine/config", None),
    ("http", "/v2/models/stats", None),
    ("http", "/v2/repository/index", {}),
    ("http", "/v2/logging", None),
    ("http", "/v2/trace/setting", None),
    ("http", "/v2/systemsharedmemory/status", None),
]


def status(triton, *request):
    with triton.http(*request) as response:
        assert API_KEY.encode() not in response.read()
        return response.status


def test_http_needs_the_key_except_for_health(guarded):
    for key in (None, "wrong", API_KEY[:-1], API_KEY + "x", "é"):
        stranger = Triton(guarded.ports)
        stranger.headers = {"Authorization": f"Bearer {key}"} if key else {}
        for request in GUARDED:
            assert status(stranger, *request) == {"openai": 401, "http": 403}[request[0]], request
        assert status(stranger, "openai", "/health") == 200
        assert status(stranger, "http", "/v2/health/ready") == 200
    for request in GUARDED:
        assert status(guarded, *request) == 200, request
    with pytest.raises(openai.AuthenticationError) as caught:
        stranger.openai.models.list()
    assert caught.value.code == "invalid_api_key"


def test_grpc_needs_the_key(guarded):
    before = guarded.metric("prompt_tokens_total")
    for key in (None, "wrong"):
        with Client(guarded.url, api_key=key) as client, pytest.raises(ClientError) as caught:
            client.generate("wide")
        assert caught.value.status == "UNAUTHENTICATED" and "--api-key" in str(caught.value)
    with Client(guarded.url, api_key=API_KEY) as client:
        client.connect()
        client._credentials = ()  # so that it is the stream that is refused
        with pytest.raises(ClientError, match="wants its API key"):
            client.generate("wide")
    with grpcclient.InferenceServerClient(guarded.url) as client:
        inputs = infer_inputs(grpcclient, COUNT)
        with pytest.raises(InferenceServerException, match="restricted"):
            client.infer("ensemble_unary", inputs)
        assert guarded.metric("prompt_tokens_total") == before
        headers = {"triton-grpc-protocol-authorization": f"Bearer {API_KEY}"}
        result = client.infer("ensemble_unary", inputs, headers=headers)
        assert result.as_numpy("num_output_tokens").item() == 3


def test_the_commands_take_the_key_and_never_echo(guarded):
    command = [HEADRACE, "generate", "wide", "--url", guarded.url]
    variables = os.environ | {"HEADRACE_API_KEY": API_KEY}
    assert subprocess.check_output(command, env=variables, text=True) == "龜🫠 done\n"
    command = [HEADRACE, "gateway", "--url", guarded.url, f"--openai-port={Ports.free().openai}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "wants its API key" in done.stderr


def test_the_gateway_alone_loads_no_torch_and_ends_open_requests_when_it_stops(smollm):
    command = [HEADRACE, "gateway", "--url", smollm.url, "--served-model-name=mine", "--api-key=k"]
    with launched(command, services=["openai"]) as server:
        client = Triton(server.ports, "k").openai
        answer = client.completions.create(
            model="mine", prompt="The capital of France is", max_tokens=1, temperature=0
        )
        assert (answer.model, answer.choices[0].text) == ("mine", " Paris")
        [process] = server.processes()
        assert not any("torch" in mapped.path for mapped in process.memory_maps())

        fields = {"max_tokens": 700, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(model="mine", prompt="Once", **fields)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(30) == 0
    assert "Traceback" not in "".join(server.output)
    wait_for(smollm.is_idle, 2)


def test_without_its_triton_the_gateway_says_so_with_503():
    command = [HEADRACE, "gateway", "--url", f"127.0.0.1:{Ports.free().grpc}"]
    with launched(command, services=["openai"]) as server:
        gateway = Triton(server.ports)
        assert status(gateway, "openai", "/health") == 503
        with pytest.raises(openai.InternalServerError, match="no gRPC server answers") as caught:
            gateway.openai.completions.create(model="ensemble", prompt="Once", stream=True)
        assert caught.value.status_code == 503
    assert "Warning: requests get status 503" in server.output[0]
