"""Steps that fail, threads that hang and processes that die, under `headrace serve`."""

import shutil
import signal
from concurrent.futures import wait
from functools import partial
from pathlib import Path

import pytest

from headrace_client import ClientError
from tests.support.faults import ENDLESS, faulty
from tests.support.streams import ROUTES, open_stream
from tests.support.triton import is_gone, wait_for

ERROR_SECONDS = 10


@pytest.mark.parametrize(
    ("fault", "reason"), [("raise", "a kernel failed"), ("allocate", "MemoryError")]
)
def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(narrow, fault, reason):
    engine, failed = narrow.process_of("engine"), narrow.metric("requests_failed_total")
    expected = narrow.client.generate("count", max_tokens=40).text
    streams = [open_stream(narrow, route, **ENDLESS) for route in ROUTES]
    narrow.cause(fault)
    for stream in streams:
        with pytest.raises(ClientError, match=f"failed in a step: {reason}"):
            stream.result(60)
    assert narrow.metric("requests_failed_total") == failed + 3
    assert narrow.client.generate("count", max_tokens=40).text == expected
    assert narrow.process_of("engine") == engine


def test_a_nan_fails_only_the_request_that_has_it(narrow):
    fields = {"context_overflow": "roll", "max_tokens": 3000}
    expected = narrow.client.generate("count", **fields).text
    streams = [open_stream(narrow, "grpc", **fields) for _ in range(2)]
    narrow.cause("nan")
    [unlucky] = [each for each in streams if each.exception(60)]
    assert "logits are not finite" in str(unlucky.exception())
    assert [each.result() for each in streams if each is not unlucky] == [expected]


def assert_fails_and_comes_back(triton, fail, cause):
    own = triton.process_of("engine").parent()
    processes, restarts = [own, *own.children()], triton.log().count("Ready again")
    streams = [open_stream(triton, route, **ENDLESS) for route in ROUTES]
    fail()
    assert not wait(streams, ERROR_SECONDS).not_done
    assert all(isinstance(stream.exception(), ClientError) for stream in streams)
    wait_for(lambda: triton.health() == 503, ERROR_SECONDS)
    assert triton.complete(prompt="count")[0] == triton.refusal({"text_input": "count"})[0] == 503
    triton.wait_for_log("Ready again", restarts + 1)
    assert cause in triton.log().rpartition("Restarting Triton")[2]
    assert all(map(is_gone, processes))
    wait_for(lambda: triton.health() == 200)
    wait_for(triton.client.is_ready)
    return [str(stream.exception()) for stream in streams]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hang", "no progress for 7 s"),
        pytest.param("die", "the thread was told to end", marks=pytest.mark.slow),
    ],
)
def test_service_comes_back_after_the_engines_thread_fails(narrow, fault, cause):
    errors = assert_fails_and_comes_back(narrow, lambda: narrow.cause(fault), cause)
    assert all(cause in error for error in errors)
    assert fault != "hang" or "faulty_forward" in narrow.log()


@pytest.mark.parametrize(
    "model",
    ["engine", *(pytest.param(m, marks=pytest.mark.slow) for m in ("tokenizer", "detokenizer"))],
)
def test_service_comes_back_after_a_process_is_killed(narrow, model):
    assert_fails_and_comes_back(narrow, narrow.process_of(model).kill, f"{model!r} has died")


def test_a_gateway_that_dies_is_replaced_and_triton_goes_on(narrow):
    engine, restarts = narrow.process_of("engine"), narrow.log().count("Ready again")
    with narrow.client.stream("count", **ENDLESS) as stream:
        pieces = iter(stream)
        next(pieces)
        narrow.gateway_process().kill()
        narrow.wait_for_log("Ready again", restarts + 1)
        assert narrow.health() == 200 and narrow.metric("requests_running") == 1
    assert "Restarting the gateway" in narrow.log() and narrow.process_of("engine") == engine


@pytest.mark.slow
def test_a_crash_is_named_by_its_signal_and_a_cleaned_temporary_folder_does_no_harm(narrow):
    triton = narrow.process_of("engine").parent()
    [models] = [word for word in triton.cmdline() if word.startswith("--model-repository=")]
    shutil.rmtree(Path(models.partition("=")[2]).parent)
    crash = partial(triton.send_signal, signal.SIGSEGV)
    assert_fails_and_comes_back(narrow, crash, "Triton was ended by signal 11 (Segmentation fault)")
    assert "Cuda" not in narrow.log()


@pytest.mark.slow
def test_while_a_step_is_paused_every_route_answers_503(narrow):
    detokenizer = narrow.process_of("detokenizer")
    detokenizer.suspend()

    def readiness():
        with narrow.http("http", "/v2/health/ready") as response:
            return response.status

    try:
        wait_for(
            lambda: readiness() == 503, 5
        )  # for a second after its last work it counts as busy
        assert narrow.refusal({"text_input": "count", "max_tokens": 1})[0] == 503
        assert narrow.complete(prompt="count", max_tokens=1)[0] == 503
    finally:
        restarts = narrow.log().count("Ready again")
        detokenizer.kill()
    narrow.wait_for_log("Ready again", restarts + 1)
    wait_for(lambda: narrow.health() == 200 and narrow.client.is_ready())


@pytest.mark.slow
def test_service_comes_back_after_triton_itself_is_killed(narrow):
    kill = narrow.process_of("engine").parent().kill
    assert_fails_and_comes_back(narrow, kill, "Triton was ended by signal 9 (Killed)")


@pytest.mark.slow
def test_service_comes_back_after_a_process_is_frozen(narrow):
    freeze = narrow.process_of("ensemble_unary").suspend
    assert_fails_and_comes_back(narrow, freeze, "has not answered for 7 s")


@pytest.mark.slow
def test_service_comes_back_after_triton_itself_is_frozen(narrow):
    freeze = narrow.process_of("engine").parent().suspend
    assert_fails_and_comes_back(narrow, freeze, "has not answered for 7 s")


@pytest.mark.slow
def test_a_crash_loop_ends_with_its_cause(talker, tmp_path):
    with faulty(talker, tmp_path, "--max-restarts=1", "--request-timeout=1") as triton:
        # The server's own deadline needs a server of its own, and borrows this one.
        for timeout in (None, 100):
            with pytest.raises(ClientError, match="deadline of 1 s"):
                triton.client.generate("count", timeout=timeout, **ENDLESS)
        triton.cause("never load")
        triton.process_of("engine").kill()
        assert triton.server.process.wait(120) == 1
    last = "headrace: the weights have gone (gave up after restart 1; see --max-restarts)\n"
    assert triton.server.output[-1] == last
