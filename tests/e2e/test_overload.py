"""The bounded queue, deadlines, priorities and salts."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from headrace_client import ClientError
from tests.support import harsh
from tests.support.faults import ENDLESS
from tests.support.triton import infer_inputs, scalar, wait_for

SEQUENCES, QUEUE = 4, 6


@contextmanager
def occupied(triton, count):
    with ExitStack() as held:
        streams = [
            held.enter_context(triton.client.stream("count", **ENDLESS)) for _ in range(count)
        ]
        wait_for(lambda: triton.metric("requests_running") == min(count, SEQUENCES))
        wait_for(lambda: triton.metric("requests_waiting") == max(0, count - SEQUENCES))
        yield streams


def test_a_full_queue_refuses_on_every_route_and_the_admitted_go_on(narrow):
    refused = narrow.metric("requests_refused_total")
    with occupied(narrow, SEQUENCES + QUEUE):
        with pytest.raises(ClientError, match="queue of 6 sequences is full") as refusal:
            narrow.client.generate("count", max_tokens=1)
        assert (refusal.value.status, refusal.value.code) == ("UNAVAILABLE", "overloaded")
        status, message = narrow.infer_refusal()
        assert status == 503 and "overloaded" in message
        for model, route in (
            ("ensemble", "generate"),
            ("ensemble_unary", "generate"),
            ("vllm_model", "generate_stream"),
        ):
            with narrow.open(route, {"text_input": "count"}, model) as response:
                assert (response.status, response.headers["Retry-After"]) == (503, "1")
                assert b"UNAVAILABLE: the server is overloaded" in response.read()
        for stream in (False, True):
            status, headers, answer = narrow.complete(prompt="count", stream=stream)
            assert (status, headers["Retry-After"]) == (429, "1")
            assert answer["error"]["code"] == "overloaded"
        assert narrow.health() == 200
        wait_for(lambda: narrow.metric("requests_refused_total") == refused + 7)
        tokens = narrow.metric("generated_tokens_total")
        wait_for(lambda: narrow.metric("generated_tokens_total") > tokens)
        assert narrow.metric("requests_running") + narrow.metric("requests_waiting") == 10


def test_a_connection_that_was_refused_is_read_again_after_a_pause(narrow):
    body = harsh.generate_body()
    head = f"POST {harsh.GENERATE} HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", narrow.ports.http), timeout=30) as link:

        def status():
            link.sendall(head.encode() + body)  # in one piece, so that it is paused
            with HTTPResponse(link) as answer:
                answer.begin()
                answer.read()
                return answer.status

        with occupied(narrow, SEQUENCES + QUEUE):
            start = time.monotonic()
            assert [status() for _ in range(4)] == [503] * 4
            assert time.monotonic() - start > 0.1  # two whole pauses at least
        wait_for(lambda: status() == 200)


def test_a_batch_is_admitted_whole_or_not_at_all(narrow):
    with occupied(narrow, SEQUENCES + QUEUE - 2):
        with pytest.raises(ClientError, match="overloaded"):
            narrow.client.generate_all(["count"] * 3, max_tokens=1)
        assert narrow.metric("requests_waiting") == QUEUE - 2


def test_an_idle_server_admits_more_than_its_queue_holds(narrow):
    assert len(narrow.client.generate_all(["count"] * 11, max_tokens=1)) == 11
    assert len(narrow.complete(prompt="count", n=100, max_tokens=1)[2]["choices"]) == 100


def test_each_sequence_of_a_request_takes_a_place(narrow):
    with narrow.client.stream("count", num_return_sequences=SEQUENCES + QUEUE - 2, **ENDLESS):
        wait_for(lambda: narrow.metric("requests_running") == 1)
        assert narrow.complete(prompt="count", n=3, max_tokens=1)[0] == 429
        assert narrow.complete(prompt="count", n=1000, max_tokens=1)[0] == 429
        assert narrow.complete(prompt="count", n=2, max_tokens=1, timeout=0.2)[0] == 504


def test_a_full_queue_refuses_before_tokenizing(narrow):
    with occupied(narrow, SEQUENCES + QUEUE):
        # The tokenizer would have found the role, and the gateway the broken body.
        with pytest.raises(ClientError, match="overloaded"):
            narrow.client.generate(messages=[{"role": "pirate", "content": "Hi"}])
        assert narrow.refusal(b"{")[0] == 503


def test_refused_and_cancelled_requests_give_their_places_back(narrow):
    for _ in range(2 * (SEQUENCES + QUEUE)):
        with pytest.raises(ClientError, match="top_k"):
            narrow.client.generate("count", top_k=-5)
        with pytest.raises(ClientError, match="cannot be used"):
            narrow.client.generate(
                "count", guided_decoding_guide_type="regex", guided_decoding_guide="("
            )
    for _ in range(2):
        with occupied(narrow, SEQUENCES + QUEUE):
            pass
        wait_for(narrow.is_idle)


@pytest.mark.parametrize(("state", "ahead"), [("running", 0), ("queued", SEQUENCES)])
def test_a_deadline_ends_a_request_with_that_reason(narrow, state, ahead):
    reason, before = (
        f"deadline of 0.5 s while it was {state}",
        narrow.metric("requests_timed_out_total"),
    )
    with occupied(narrow, ahead):
        with pytest.raises(ClientError, match=reason) as ending:
            narrow.client.generate("count", timeout=0.5, **ENDLESS)
        assert ending.value.status == "DEADLINE_EXCEEDED"
        status, message = narrow.refusal({"text_input": "count", "timeout": 500_000, **ENDLESS})
        assert status == 503 and "DEADLINE_EXCEEDED" in message and reason in message
        status, message = narrow.infer_refusal(timeout=500_000)
        assert status == 503 and "DEADLINE_EXCEEDED" in message and reason in message
        status, _, answer = narrow.complete(prompt="count", timeout=0.5, **ENDLESS)
        assert status == 504 and reason in answer["error"]["message"]
        arrays = {
            "text_input": scalar(b"count", np.object_),
            "context_overflow": scalar(b"roll", np.object_),
            "max_tokens": scalar(10**9, np.int32),
        }
        with (
            grpcclient.InferenceServerClient(narrow.url) as client,
            pytest.raises(InferenceServerException, match=reason),
        ):
            client.infer("ensemble_unary", infer_inputs(grpcclient, arrays), timeout=500_000)
    assert narrow.metric("requests_timed_out_total") == before + 5


def test_a_stream_keeps_the_tokens_from_before_its_deadline(narrow):
    tokens = []
    with pytest.raises(ClientError, match="deadline"):
        for piece in narrow.client.stream("count", timeout=0.5, **ENDLESS):
            tokens += piece.token_ids
    assert tokens[:20] == narrow.client.generate("count", max_tokens=20).token_ids


def test_no_grammar_is_compiled_for_a_request_that_is_already_too_late(narrow):
    unusable = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}
    with pytest.raises(ClientError, match=r"deadline .* while it was queued"):
        narrow.client.generate("count", timeout=1e-6, **unusable)


@pytest.mark.parametrize("timeout", [-1, "soon"])
def test_a_bad_timeout_is_refused_by_name(narrow, timeout):
    status, message = narrow.refusal({"text_input": "count", "timeout": timeout})
    assert status == 400 and "timeout" in message
    status, _, answer = narrow.complete(prompt="count", timeout=timeout)
    assert (status, answer["error"]["param"]) == (400, "timeout")


def test_urgent_requests_go_first_but_the_longest_waiter_is_passed_only_three_times(narrow):
    priorities = [9, 0, -1, 0, 0, 0]
    with (
        occupied(narrow, SEQUENCES) as holders,
        ExitStack() as held,
        ThreadPoolExecutor(6) as readers,
    ):
        streams, firsts = [], []
        for count, priority in enumerate(priorities, 1):
            stream = narrow.client.stream("count", priority=priority, **ENDLESS)
            streams.append(held.enter_context(stream))
            firsts.append(readers.submit(next, iter(stream)))
            wait_for(lambda count=count: narrow.metric("requests_waiting") == count)
        order, leaving = [], holders[0]
        for seated in range(len(priorities)):
            leaving.cancel()
            wait_for(lambda seated=seated: sum(each.done() for each in firsts) > seated)
            order += [i for i, each in enumerate(firsts) if each.done() and i not in order]
            leaving = streams[order[-1]]
    assert order == [2, 1, 3, 0, 4, 5]


def test_only_requests_with_the_same_salt_share_prefixes(narrow):
    prompt = list(range(20, 100))

    def cached(**salt):
        answer = narrow.complete(prompt=prompt, max_tokens=1, **salt)[2]
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    tenants = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]
    assert [cached(**salt) for salt in tenants * 2] == [0, 0, 0, 64, 64, 64]
    hits = narrow.metric("prefix_cache_hit_tokens_total")
    for salt, hit in (("c", 0), ("d", 0), ("c", 32)):
        fields = json.dumps({"max_tokens": 1, "cache_salt": salt, "priority": 1})
        narrow.generate("vllm_model", text_input=" one" * 40, sampling_parameters=fields)
        assert narrow.metric("prefix_cache_hit_tokens_total") == hits + hit
