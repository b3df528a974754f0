"""The gateway in front of Triton's HTTP port: what it checks, passes on and corrects."""

import codecs
import gzip
import http.client
import json
import os
import socket
import sys
import zlib
from contextlib import ExitStack, closing, suppress

import openai
import psutil
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from headrace import request_limits
from headrace.gateway import uploads
from scripts.server import launched
from tests.e2e.conftest import API_KEY
from tests.e2e.test_unary import COUNT
from tests.support import harsh
from tests.support.faults import ENDLESS
from tests.support.triton import Triton, infer_inputs, posted, wait_for


def post(triton, path, body, headers=None):
    with triton.http("http", path, body, headers) as response:
        return response.status, json.loads(response.read())


@pytest.mark.parametrize("name", harsh.REFUSED)
def test_what_triton_would_misread_or_die_of_is_refused(narrow, name):
    *request, status, problem = harsh.REFUSED[name]
    engine, (got, answer) = narrow.process_of("engine"), post(narrow, *request)
    assert got == status and problem in answer["error"]
    assert narrow.process_of("engine") == engine


def test_a_body_is_read_alike_whatever_its_type_encoding_or_mark(narrow):
    body = harsh.generate_body(note="x=&" * 1_500_000)
    expected = post(narrow, harsh.GENERATE, harsh.generate_body())
    for sent, headers in (
        (body, harsh.FORM),
        (gzip.compress(body), harsh.GZIP),
        (zlib.compress(body), {"Content-Encoding": "deflate"}),
        (codecs.BOM_UTF8 + body, {"Expect": "100-continue"}),
    ):
        assert post(narrow, harsh.GENERATE, sent, headers) == expected
    assert expected[0] == 200


def test_null_is_not_given_head_is_get_and_invocations_takes_a_mark(narrow):
    nulls = harsh.generate_body(parameters=None, top_k=None, note=None)
    assert post(narrow, harsh.GENERATE, nulls) == post(
        narrow, harsh.GENERATE, harsh.generate_body()
    )
    with closing(http.client.HTTPConnection("127.0.0.1", narrow.ports.http)) as link:
        for path in ("/v2/health/live", "/v2/health/ready", "/health"):
            link.request("HEAD", path)
            with link.getresponse() as response:
                assert (response.status, response.read()) == (200, b"")
    chat = {"messages": [{"role": "user", "content": "count"}], "max_tokens": 1}
    _, answer = post(narrow, "/invocations", codecs.BOM_UTF8 + json.dumps(chat).encode())
    assert answer["object"] == "chat.completion"


def test_uploads_that_have_not_ended_take_no_place_in_the_queue(narrow):
    with ExitStack() as links:
        for _ in range(40):
            link = links.enter_context(socket.create_connection(("127.0.0.1", narrow.ports.http)))
            head = f"POST {harsh.GENERATE} HTTP/1.1\r\nHost: here\r\nContent-Length: 2\r\n\r\n"
            link.sendall(head.encode() + b"{")
        assert post(narrow, harsh.GENERATE, harsh.generate_body())[0] == 200


def test_a_key_that_comes_twice_is_read_once(narrow):
    body = b'{"text_input": "count", "max_tokens": 4294967299, "max_tokens": 2}'
    assert post(narrow, harsh.GENERATE, body)[1]["num_output_tokens"] == 2


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_sends_binary_tensors_and_reads_every_route(script, compression):
    with closing(httpclient.InferenceServerClient(f"127.0.0.1:{script.ports.http}")) as client:
        result = client.infer(
            "ensemble_unary",
            infer_inputs(httpclient, COUNT),
            request_id="mine",
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
        assert result.as_numpy("text_output").tolist() == [b" one two three"]
        assert result.get_response()["id"] == "mine"
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("ensemble", "1") and not client.is_model_ready("absent")
        assert client.get_server_metadata()["name"] == "triton"
        assert client.get_model_config("engine")["model_transaction_policy"]["decoupled"]
        assert "ensemble" in [model["name"] for model in client.get_model_repository_index()]
        assert client.get_inference_statistics("ensemble")["model_stats"]
        assert client.update_log_settings({"log_verbose_level": 0})["log_verbose_level"] == 0


def test_the_openai_routes_answer_on_tritons_port_but_not_the_reverse(script):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{script.ports.http}/v1", api_key="-") as client:
        answer = client.completions.create(model="", prompt="count", max_tokens=1, temperature=0)
    assert answer.choices[0].text == " one"
    with script.http("openai", "/v2/models/ensemble") as response:
        assert response.status == 404


def test_an_error_names_its_code_and_field(narrow):
    assert narrow.refusal({"text_input": "count", "top_k": -7})[1].endswith("[field=top_k]")
    _, message = narrow.refusal({"input_ids": [9] * 600})
    assert message.endswith("[code=context_length_exceeded]")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (harsh.GENERATE, {"text_input": "count", **ENDLESS}),
        ("/v2/models/ensemble_unary/generate", {"text_input": "count", **ENDLESS}),
        ("/v2/models/vllm_model/generate", {"text_input": "count", "parameters": ENDLESS}),
        ("/v2/models/engine/generate", {"input_ids": [9], **ENDLESS}),
        (
            harsh.INFER,
            harsh.infer_body(
                harsh.tensor("max_tokens", "INT32", [10**9]),
                harsh.tensor("context_overflow", "BYTES", ["roll"]),
            ),
        ),
    ],
)
def test_a_client_that_leaves_cancels_its_request(narrow, path, body):
    cancelled = narrow.metric("requests_cancelled_total")
    with posted(narrow, "http", path, body):
        wait_for(lambda: narrow.metric("requests_running") == 1)
    wait_for(narrow.is_idle, 5)
    wait_for(lambda: narrow.metric("requests_cancelled_total") == cancelled + 1)
    # So does one that leaves at once, whose cancel may overtake it.
    for _ in range(5):
        with posted(narrow, "http", path, body):
            pass


def test_uploads_that_stop_short_are_bounded_together_and_then_given_up(narrow):
    most, gateway = request_limits.BODY.most, narrow.gateway_process()
    before, statuses = gateway.memory_info().rss, []
    with ExitStack() as held:
        links = []
        for _ in range(12):
            links.append(held.enter_context(posted(narrow, "http", harsh.GENERATE, length=most)))
            with suppress(OSError):
                links[-1].sendall(bytes(most - 1))
        assert gateway.memory_info().rss - before < 2 * uploads.MOST_BYTES
        assert narrow.generate(text_input="count", max_tokens=1)["num_output_tokens"] == 1
        statuses = [link.recv(12)[-3:] for link in links]
    assert statuses.count(b"503") >= 6 and statuses.count(b"408") >= 3
    assert post(narrow, harsh.GENERATE, harsh.generate_body().ljust(most))[0] == 200


def test_triton_itself_takes_http_only_from_the_gateway(guarded):
    [triton] = [
        process
        for process in psutil.Process().children(recursive=True)
        if f"--grpc-port={guarded.ports.grpc}" in process.cmdline() and "triton" in process.name()
    ]
    [port] = [word[12:] for word in triton.cmdline() if word.startswith("--http-port=")]
    assert "--http-address=127.0.0.1" in triton.cmdline() and API_KEY not in str(triton.cmdline())
    with closing(http.client.HTTPConnection("127.0.0.1", int(port))) as link:
        link.request("GET", "/v2/models/ensemble", headers=guarded.headers)
        assert link.getresponse().status == 403


# Loopback passes for a public address here, so that the test binds none.
_PUBLIC = """
from headrace.launch import addresses
addresses.is_public = lambda ip: True
from headrace.cli.main import main
main()
"""


@pytest.mark.parametrize("key", ["", pytest.param("hunter2", marks=pytest.mark.slow)])
def test_on_a_public_host_the_control_apis_need_a_key_which_shows_in_no_arguments(scripted, key):
    variables = os.environ | {"HEADRACE_API_KEY": key}
    with launched([sys.executable, "-c", _PUBLIC, "serve", scripted], env=variables) as server:
        triton = Triton(server.ports, key)
        triton.assert_healthy()
        assert not any("hunter2" in str(each.cmdline()) for each in server.processes())
        for path in (
            "/v2/logging",
            "/v2/models/engine/trace/setting",
            "/v2/systemsharedmemory/status",
        ):
            with triton.http("http", path) as response:
                assert response.status == (200 if key else 403)
                assert key or b"api-key" in response.read()
        with grpcclient.InferenceServerClient(triton.url) as client:
            for control in (client.get_log_settings, client.get_model_repository_index):
                with pytest.raises(InferenceServerException, match="restricted"):
                    control()
            headers = {"triton-grpc-protocol-authorization": f"Bearer {key}"}
            assert client.get_model_metadata("ensemble", headers=headers).name == "ensemble"
            assert not key or client.get_log_settings(headers=headers).settings
