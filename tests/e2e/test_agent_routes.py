"""vLLM's small routes; and keys, limits, overload and cancels on all that agents use."""

import json
from contextlib import ExitStack
from importlib.metadata import version

import pytest
from transformers import AutoTokenizer

from headrace import request_limits
from headrace.gateway.apis.response_store import ResponseStore
from headrace.gateway.errors import ApiError
from tests.support.checkpoints import SMOLLM
from tests.support.faults import ENDLESS
from tests.support.triton import posted, wait_for

MESSAGES = [{"role": "user", "content": "count"}]
GENERATING = {
    "/v1/responses": {"input": "count", "ignore_eos": True} | ENDLESS,
    "/v1/messages": {"messages": MESSAGES, "ignore_eos": True} | ENDLESS,
}
ROUTES = GENERATING | {
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/tokenize": {"prompt": "count"},
    "/detokenize": {"tokens": [9]},
}


def test_tokenize_and_detokenize_agree_with_transformers(smollm):
    tokenizer, text = AutoTokenizer.from_pretrained(SMOLLM), "é龜<|im_end|>" + " word" * 5000
    ids = tokenizer.encode(text)
    expected = {"count": len(ids), "max_model_len": 800, "tokens": ids, "token_strs": None}
    assert smollm.post("/tokenize", {"prompt": text}) == (200, expected)
    assert smollm.post("/detokenize", {"tokens": ids}) == (200, {"prompt": text})
    for opens in (False, True):
        body = {"messages": MESSAGES, "add_generation_prompt": opens, "return_token_strs": True}
        chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=opens)["input_ids"]
        answer = smollm.post("/tokenize", body)[1]
        assert answer["tokens"] == chat
        assert answer["token_strs"] == tokenizer.convert_ids_to_tokens(chat)
    assert smollm.post("/tokenize", {"prompt": ""})[1]["tokens"] == []
    assert smollm.post("/detokenize", {"tokens": []}) == (200, {"prompt": ""})
    status, answer = smollm.post("/detokenize", {"tokens": [10**6]})
    assert (status, answer["error"]["param"]) == (400, "tokens")


def test_the_first_token_may_be_left_out(script):
    for adds, count in ((True, 2), (False, 1)):
        body = {"prompt": "count", "add_special_tokens": adds}
        assert script.post("/tokenize", body)[1]["count"] == count
        assert script.complete(**body)[2]["usage"]["prompt_tokens"] == count


def test_the_version_and_the_length_are_told(smollm):
    assert smollm.post("/version", None) == (200, {"version": version("headrace")})
    assert smollm.openai.models.list().data[0].max_model_len == 800


def test_more_tokens_than_the_limit_are_counted_but_not_returned(script):
    text = "x" * request_limits.TOKENIZED.most
    assert (
        "the limit is 1048576" in script.post("/tokenize", {"prompt": text})[1]["error"]["message"]
    )
    body = {"messages": [{"role": "user", "content": text}]}
    assert script.post("/v1/messages/count_tokens", body)[1]["input_tokens"] > len(text)


@pytest.mark.parametrize("path", [*ROUTES, "/version", "/v1/responses/resp_0"])
def test_each_needs_the_key(agent, path):
    status, answer = agent.post(path, ROUTES.get(path), {"Authorization": "Bearer wrong"})
    assert (status, "type" in answer) == (401, "messages" in path)


@pytest.mark.parametrize("path", ROUTES)
def test_a_body_past_the_limit_is_refused_unread(narrow, path):
    with posted(narrow, "openai", path, length=request_limits.BODY.most + 1) as link:
        answer = link.recv(4096)
    assert b" 413 " in answer


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(narrow, path, stream):
    with posted(narrow, "openai", path, GENERATING[path] | {"stream": stream}):
        wait_for(lambda: narrow.metric("requests_running") == 1)
    wait_for(narrow.is_idle, 20)


def test_overload_is_told_in_each_apis_way(narrow):
    with ExitStack() as held:
        for _ in range(10):
            held.enter_context(posted(narrow, "openai", "/v1/messages", GENERATING["/v1/messages"]))
        wait_for(lambda: narrow.metric("requests_waiting") == 6)
        for path, body in ROUTES.items():
            with narrow.http("openai", path, body) as response:
                error = json.loads(response.read())["error"]
            expected = (529, "overloaded_error") if "messages" in path else (429, "server_error")
            assert (response.status, error["type"]) == expected and response.headers["Retry-After"]
        assert narrow.openai.models.list().data[0].max_model_len > 0


@pytest.mark.parametrize(
    ("path", "last"),
    [("/v1/responses", ["error", "response.failed"]), ("/v1/messages", ["error"])],
)
def test_a_stream_that_fails_ends_with_its_apis_events(narrow, path, last):
    with narrow.http("openai", path, GENERATING[path] | {"stream": True, "timeout": 2}) as response:
        events = [each.split("\n") for each in response.read().decode().strip().split("\n\n")]
    assert response.status == 200
    bodies = [json.loads(data.removeprefix("data: ")) for _, data in events]
    assert [name for name, _ in events] == [f"event: {body['type']}" for body in bodies]
    assert [body["type"] for body in bodies[-len(last) :]] == last
    assert bodies[-len(last)]["error"]["message"]


def test_the_store_is_bounded_and_keeps_the_conversation_that_is_in_use():
    store = ResponseStore(most_bytes=10_000)

    def add(name, previous=None):
        store.add({"id": name, "previous_response_id": previous, "output": []}, ["x" * 1000])

    add("first")
    add("second", "first")
    for number in range(20):
        add(f"other {number}")
        assert len(store.history("second")) == 2
    with pytest.raises(ApiError, match="not stored"):
        store.history("other 10")
