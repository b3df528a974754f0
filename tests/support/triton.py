"""Talks to a running Triton over HTTP, and over gRPC with tritonclient itself."""

import http.client
import json
import queue
import socket
import time
from contextlib import closing, contextmanager, suppress

import numpy as np
import openai
import psutil
import tritonclient.grpc as grpcclient
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, TypeAdapter
from tritonclient.utils import np_to_triton_dtype

from headrace_client import Client


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def conforms(received, kind, *untyped):
    """An SDK's object, checked against that type. The SDKs themselves take anything."""
    parsed = TypeAdapter(kind).validate_python(received.to_dict(mode="json"))
    pending = [parsed]
    for each in pending:
        if isinstance(each, BaseModel):
            assert (each.model_extra or {}).keys() <= set(untyped), each
            pending += vars(each).values()
        elif isinstance(each, list):
            pending += each
    return received


def as_list(value):
    """Triton writes a tensor of one element as a scalar."""
    return value if isinstance(value, list) else [value]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def posted(triton, service, path, body=b"", length=None):
    """A connection whose client has sent this much, and has hardly any room for an answer."""
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.settimeout(60)
        link.connect(("127.0.0.1", getattr(triton.ports, service)))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: here\r\nContent-Length: {length or len(body)}"
        link.sendall(f"{head}\r\n\r\n".encode() + body)
        yield link


class Triton:
    def __init__(self, ports, api_key=None):
        self.ports = ports
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.url = f"127.0.0.1:{ports.grpc}"
        self.client = Client(self.url, api_key=api_key)
        self.openai_url = f"http://127.0.0.1:{ports.openai}/v1"
        self.openai = openai.OpenAI(base_url=self.openai_url, api_key=api_key or "-", max_retries=0)

    @contextmanager
    def http(self, service, path, body=None, headers=None):
        """A GET, or with a body a POST."""
        port = getattr(self.ports, service)
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
            payload = body if isinstance(body, bytes | None) else json.dumps(body)
            method, headers = "GET" if body is None else "POST", self.headers | (headers or {})
            link.request(method, path, payload, headers)
            with link.getresponse() as response:
                yield response

    def open(self, route, body, model="ensemble"):
        return self.http("http", f"/v2/models/{model}/{route}", body)

    def generate(self, model="ensemble", **body):
        with self.open("generate", body, model) as response:
            answer = strict_json(response.read())
        assert response.status == 200 and "error" not in answer, answer
        return answer

    def generate_stream(self, model="ensemble", **body):
        with self.open("generate_stream", body | {"stream": True}, model) as response:
            lines = response.read().split(b"\n")
        assert response.status == 200, lines
        return [strict_json(line.removeprefix(b"data: ")) for line in lines if line]

    def refusal(self, body, route="generate", model="ensemble"):
        with self.open(route, body, model) as response:
            return response.status, json.loads(response.read().removeprefix(b"data: "))["error"]

    def infer_refusal(self, **parameters):
        """Of an endless request to /infer."""
        values = [
            ("text_input", "BYTES", "count"),
            ("context_overflow", "BYTES", "roll"),
            ("max_tokens", "INT32", 10**9),
        ]
        inputs = [
            {"name": name, "datatype": datatype, "shape": [1, 1], "data": [value]}
            for name, datatype, value in values
        ]
        return self.refusal({"inputs": inputs, "parameters": parameters}, "infer", "ensemble_unary")

    @contextmanager
    def grpc_stream(self, model="ensemble", outputs=None, **arrays):
        """Sends one request with tritonclient. Gives the client and a queue of what comes back."""
        inputs = infer_inputs(grpcclient, arrays)
        wanted = outputs and [grpcclient.InferRequestedOutput(name) for name in outputs]
        received = queue.Queue()
        with grpcclient.InferenceServerClient(self.url) as client:
            client.start_stream(lambda result, error: received.put(error or result))
            client.async_stream_infer(model, inputs, outputs=wanted)
            yield client, received

    def grpc_responses(self, *arguments, **arrays):
        with self.grpc_stream(*arguments, **arrays) as (client, received):
            client.stop_stream()
        return list(received.queue)

    def health(self):
        with self.http("openai", "/health") as response:
            return response.status

    def complete(self, **body):
        """The gateway's status, headers and answer."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        with self.http("openai", path, body) as response:
            return response.status, response.headers, json.loads(response.read())

    def post(self, path, body, headers=None):
        """The gateway's status and answer."""
        with self.http("openai", path, body, headers) as response:
            return response.status, strict_json(response.read())

    def prompt_of(self, **chat):
        tokens = self.post("/tokenize", chat)[1]["tokens"]
        return self.post("/detokenize", {"tokens": tokens})[1]["prompt"]

    def metrics_text(self):
        with self.http("metrics", "/metrics") as response:
            return response.read().decode()

    def metric(self, name):
        samples = (
            s for f in text_string_to_metric_families(self.metrics_text()) for s in f.samples
        )
        return next(each.value for each in samples if each.name == f"headrace_{name}")

    def is_idle(self):
        gauges = ("kv_blocks_used", "requests_running", "requests_waiting")
        return not any(self.metric(name) for name in gauges)

    def assert_healthy(self):
        """Every block is back, and a plain request still works."""
        wait_for(self.is_idle)
        assert self.generate(text_input="count", max_tokens=1)["num_output_tokens"] == 1


def infer_inputs(protocol, arrays):
    """`protocol` is one of tritonclient's modules."""
    inputs = []
    for name, array in arrays.items():
        inputs.append(protocol.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def column(values, dtype):
    """One value for each prompt of a batch."""
    return np.array([[value] for value in values], dtype)


def scalar(value, dtype):
    return np.array([[value]], dtype)


def word_of_some(client, prompt, **fields):
    """A stop string that some of a seeded request's sequences meet midway, and others never.

    Which words a seed gives depends on the processor.
    """
    texts = [each.text for each in client.generate_all(prompt, **fields)]
    words = (word for text in texts for word in text.split()[2:-1] if len(word) > 3)
    return next(word for word in words if sum(word in text for text in texts) == 1)
