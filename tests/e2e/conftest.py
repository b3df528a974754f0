"""Servers are shared by all tests, and checked after each one that used them."""

import os
from contextlib import contextmanager

import pytest

from scripts.server import HEADRACE, launched
from tests.support.agent import agent_llama
from tests.support.checkpoints import PIECES, SMOLLM, sentencepiece_tokenizer, tiny_llama
from tests.support.faults import faulty
from tests.support.hub import local_hub
from tests.support.tool_calls import calling_llama
from tests.support.triton import Triton

API_KEY = "s3cret=:,key"


@contextmanager
def served(*arguments, api_key=None):
    guard = [f"--api-key={api_key}"] if api_key else []
    with launched([HEADRACE, "serve", *arguments, *guard]) as server:
        triton = Triton(server.ports, api_key)
        triton.server = server
        with triton.client, triton.openai:
            yield triton
        assert server.process.poll() is None, "".join(server.output)


@pytest.fixture(scope="session")
def smollm_server():
    # Small limits, so that tests reach chunking, queueing and preemption quickly.
    limits = ["--max-model-len=800", "--kv-cache-tokens=1024", "--max-num-seqs=8"]
    with served(SMOLLM, *limits, "--max-num-batched-tokens=32") as triton:
        yield triton


@pytest.fixture(scope="session")
def default_model():
    """For the slow tests."""
    with served("--kv-cache-tokens=8192") as triton:
        yield triton


@pytest.fixture(scope="session")
def scripted_server(scripted):
    # One token a step and no pause between responses, so that text is cut wherever it can be.
    with served(scripted, "--stream-delay-ms=0", "--max-num-batched-tokens=1") as triton:
        yield triton


@pytest.fixture(scope="session")
def guarded_server(tmp_path_factory):
    """Has the server options that the others lack, and a model that calls tools."""
    model = calling_llama(tmp_path_factory.mktemp("calling"))
    flags = ["--echo-prompt", "--served-model-name=acme/caller", "--stream-delay-ms=0"]
    with served(model, *flags, "--max-num-batched-tokens=16", api_key=API_KEY) as triton:
        yield triton


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    model = agent_llama(tmp_path_factory.mktemp("agent"))
    flags = ["--served-model-name=agent", "--stream-delay-ms=0", "--kv-cache-tokens=131072"]
    with served(model, *flags, api_key=API_KEY) as triton:
        yield triton


@pytest.fixture
def agent(agent_server):
    yield agent_server
    agent_server.assert_healthy()


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A random Llama with a tokenizer, which never stops by itself."""
    folder = tmp_path_factory.mktemp("talker")
    return sentencepiece_tokenizer(tiny_llama(folder, vocab_size=len(PIECES)))


@pytest.fixture(scope="session")
def narrow_server(talker, tmp_path_factory):
    """Four requests run and six wait. Tests may make it fail."""
    flags = ["--max-num-seqs=4", "--max-queued-requests=6", "--kv-cache-tokens=8192"]
    with faulty(talker, tmp_path_factory.mktemp("narrow"), *flags, "--max-restarts=99") as triton:
        yield triton


@pytest.fixture
def narrow(narrow_server):
    yield narrow_server
    narrow_server.assert_healthy()


@pytest.fixture
def hub(tmp_path):
    with local_hub() as server:
        server.variables = {n: v for n, v in os.environ.items() if not n.startswith("HF_")}
        server.variables["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        server.variables["HF_HOME"] = str(tmp_path / "home")
        yield server


@pytest.fixture
def guarded(guarded_server):
    yield guarded_server
    guarded_server.assert_healthy()


@pytest.fixture
def smollm(smollm_server):
    yield smollm_server
    smollm_server.assert_healthy()


@pytest.fixture
def script(scripted_server):
    yield scripted_server
    scripted_server.assert_healthy()
