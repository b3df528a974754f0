"""Health checks ask the engine itself. And SageMaker's names for the gateway's routes."""

import json

import pytest

from headrace.launch.repository import write_repository
from headrace_client import ClientError
from tests.support.stock_triton import stock_triton
from tests.support.triton import wait_for

# Its loop fails at its first step. Triton 2.51 never calls `is_ready`, so this leaves its answer.
DOOMED_ENGINE = """
from pathlib import Path
from headrace.triton_models.engine import EngineModel

class TritonPythonModel(EngineModel):
    def build_engine(self, options, gpu):
        input_processor, engine = super().build_engine(options, gpu)
        engine.step = lambda: 1 / 0
        return input_processor, engine

    def execute(self, requests):
        # Newer Tritons ask before every cancel too, so draining must not count.
        self._service.status("draining")
        Path(__file__).with_name("is_ready").write_text(repr(self.is_ready()))
        self._service.status("serving")
        super().execute(requests)
"""


@pytest.mark.slow
def test_an_engine_whose_loop_has_failed_is_not_ready(scripted, tmp_path):
    write_repository(tmp_path / "models", {"model": str(scripted)})
    engine = tmp_path / "models" / "engine" / "1"
    (engine / "model.py").write_text(DOOMED_ENGINE)
    with stock_triton(tmp_path / "models", tmp_path) as (triton, _):
        assert triton.client.is_ready() and (engine / "is_ready").read_text() == "True"
        with pytest.raises(ClientError, match="division by zero"):
            triton.client.generate("count")
        assert not triton.client.is_ready() and (engine / "is_ready").read_text() == "False"


def test_a_health_check_passes_the_queue_and_counts_as_no_tokens(smollm):
    with smollm.client.stream(["Once"] * 24, max_tokens=700, ignore_eos=True):
        wait_for(lambda: smollm.metric("requests_waiting") >= 16)
        assert smollm.client.is_ready()
        assert smollm.metric("requests_waiting") >= 16
    wait_for(smollm.is_idle)
    before = smollm.metric("prompt_tokens_total")
    assert smollm.client.is_ready()
    smollm.generate(input_ids=[1, 2, 3], max_tokens=1)
    assert smollm.metric("prompt_tokens_total") == before + 3


def invoke(server, body, **headers):
    with server.http("openai", "/invocations", body, headers) as response:
        return response.status, response.read()


def test_an_invocation_is_a_chat_or_a_completion_by_its_body(script):
    fields = {"max_tokens": 2, "temperature": 0}
    _, answer = invoke(script, {"prompt": "count", **fields})
    assert json.loads(answer)["choices"][0]["text"] == " one two"
    chat = {"messages": [{"role": "user", "content": "count"}], **fields}
    assert json.loads(invoke(script, chat)[1])["object"] == "chat.completion"
    assert invoke(script, chat | {"stream": True})[1].endswith(b"data: [DONE]\n\n")
    status, answer = invoke(script, {"inputs": "count"})
    assert status == 400 and b"none of messages, prompt" in answer


def test_an_invocation_needs_the_key_and_a_ping_does_not(guarded):
    assert invoke(guarded, {"prompt": "count"}, Authorization="")[0] == 401
    for body in (None, b""):  # a GET, and a POST
        with guarded.http("openai", "/ping", body, {"Authorization": ""}) as response:
            assert response.status == 200
