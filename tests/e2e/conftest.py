"""Servers are shared by all tests, and checked after each one that used them."""

from contextlib import contextmanager

import pytest

from benchmarks.server import HEADRACE, launched
from tests.support.checkpoints import SMOLLM
from tests.support.triton import Triton


@contextmanager
def served(*arguments):
    with launched([HEADRACE, "serve", *arguments]) as server:
        triton = Triton(server.ports)
        with triton.client:
            yield triton
        assert server.process.poll() is None, "".join(server.output)


@pytest.fixture(scope="session")
def smollm_server():
    # Small limits, so that tests reach chunking, queueing and preemption quickly.
    limits = ["--max-model-len=800", "--kv-cache-tokens=1024", "--max-num-seqs=8"]
    with served(SMOLLM, *limits, "--max-num-batched-tokens=32") as triton:
        yield triton


@pytest.fixture(scope="session")
def scripted_server(scripted):
    # One token a step and no pause between responses, so that text is cut wherever it can be.
    with served(scripted, "--stream-delay-ms=0", "--max-num-batched-tokens=1") as triton:
        yield triton


@pytest.fixture
def smollm(smollm_server):
    yield smollm_server
    smollm_server.assert_healthy()


@pytest.fixture
def script(scripted_server):
    yield scripted_server
    scripted_server.assert_healthy()
