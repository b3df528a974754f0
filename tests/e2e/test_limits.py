"""What one request may hold, and what the largest ones cost the others."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from headrace import request_limits as limits
from headrace_client import ClientError
from tests.support.faults import ENDLESS
from tests.support.triton import posted, wait_for

MESSAGE = {"role": "user", "content": "count"}
TOOL = {"type": "function", "function": {"name": "now"}}


def nested(levels):
    schema = {"type": "integer"}
    for _ in range(levels - 1):
        schema = {"items": schema}
    return schema


def guide(kind, text):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}


# Each gives the ensemble's fields and the gateway's, for a count of what the limit counts.
CASES = {
    "PROMPT": lambda n: ({"text_input": "x" * n}, {"prompt": "x" * n}),
    "MESSAGES": lambda n: ({"messages": [MESSAGE] * n},) * 2,
    "TOOLS": lambda n: ({"messages": [MESSAGE], "tools": [TOOL] * n},) * 2,
    "STOP_STRINGS": lambda n: ({"stop_words": ["x"] * n}, {"stop": ["x"] * n}),
    "WORDS": lambda n: ({"bad_words": ["x"] * n},) * 2,
    "PHRASE": lambda n: ({"stop_words": ["x" * n]}, {"stop": "x" * n}),
    "BIASES": lambda n: ({"logit_bias": dict.fromkeys(range(n), 1)},) * 2,
    "DEFINITION": lambda n: (guide("regex", "x" * n), {"guided_regex": "x" * n}),
    "NESTING": lambda n: (guide("json_schema", nested(n)), {"guided_json": nested(n)}),
    "SEQUENCES": lambda n: ({"num_return_sequences": n}, {"n": n}),
    "TOP_LOGPROBS": lambda n: ({"num_top_log_probs": n}, {"logprobs": n}),
}


def with_prompt(fields, name):
    return {"max_tokens": 1} | ({} if "messages" in fields else {name: "count"}) | fields


@pytest.mark.parametrize("name", CASES)
def test_one_past_a_limit_is_refused_with_both_figures(narrow, name):
    most = getattr(limits, name).most
    for_triton, for_gateway = CASES[name](most + 1)
    with pytest.raises(ClientError, match=rf"{most + 1}\b.* {most}\b") as refusal:
        narrow.client.generate_all(**with_prompt(for_triton, "text_input"))
    assert refusal.value.status == "INVALID_ARGUMENT" and len(str(refusal.value)) < 300
    status, _, answer = narrow.complete(**with_prompt(for_gateway, "prompt"))
    assert status == 400 and str(most) in answer["error"]["message"]


@pytest.mark.parametrize(
    "name", ["STOP_STRINGS", "WORDS", "PHRASE", "NESTING", "SEQUENCES", "TOP_LOGPROBS"]
)
def test_a_request_at_a_limit_is_served(narrow, name):
    fields = CASES[name](getattr(limits, name).most)[1]
    assert narrow.complete(**with_prompt(fields, "prompt"))[0] == 200


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"text_input": ["count"] * 5, "num_return_sequences": 1000}, limits.BATCH_SEQUENCES),
        ({"input_ids": [9] * 40_000, "num_return_sequences": 1000}, limits.SEQUENCE_TOKENS),
        (
            {"input_ids": [9] * 3000, "num_top_log_probs": 100, "return_prompt_log_probs": True},
            limits.PROMPT_LOGPROBS,
        ),
        (
            {"input_ids": [9], "num_top_log_probs": 100, "max_tokens": 11_000},
            limits.OUTPUT_LOGPROBS,
        ),
        ({"text_input": ["x" * 2**23] * 5}, limits.BODY),
        ({"text_input": ["count"] * 9, "cache_salt": " " * 2**19}, limits.SETTING),
        ({"input_ids": [9], "logit_bias": " " * (2**22 + 1)}, limits.SETTING),
    ],
)
def test_fields_that_are_too_much_together_are_refused(narrow, fields, limit):
    with pytest.raises(ClientError, match=f"but the limit is {limit.most};"):
        narrow.client.generate_all(**{"context_overflow": "roll", "max_tokens": 1} | fields)


def test_a_flood_of_parameters_is_refused(narrow):
    keys = {f"key{number}": 1 for number in range(limits.PARAMETERS.most + 1)}
    for model in ("ensemble", "ensemble_unary", "vllm_model"):
        _, message = narrow.refusal({"text_input": "count", **keys}, model=model)
        assert "65 parameters, but the limit is 64" in message


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"prompt": [[1] * 200_000] + [[1]] * 255}, "prompt", "the batch, padded, has"),
        ({"prompt": ["a"] * 256, "cache_salt": "x" * 2**21}, "cache_salt", "over 256 prompts"),
        ({"prompt": ["a"] * 256, "stop": ["x" * 2**21]}, "stop", "over 256 prompts"),
        ({"prompt": ["a"] * 256, "guided_regex": "x" * 2**19}, "guided_regex", "over 256 prompts"),
    ],
)
def test_the_gateway_refuses_a_batch_before_it_has_grown(narrow, body, param, message):
    def peak_kilobytes():
        status = Path(f"/proc/{narrow.gateway_process().pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    Path(f"/proc/{narrow.gateway_process().pid}/clear_refs").write_text("5")
    before = peak_kilobytes()
    status, _, answer = narrow.complete(**body)
    assert (status, answer["error"]["param"]) == (400, param)
    assert message in answer["error"]["message"] and peak_kilobytes() - before < 60_000


def test_too_large_a_body_is_refused_before_it_is_sent(narrow):
    with posted(narrow, "openai", "/v1/completions", length=limits.BODY.most + 1) as link:
        assert link.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.slow
def test_short_prompts_overtake_a_huge_one_in_the_tokenizer(smollm):
    with ThreadPoolExecutor(1) as thread:
        huge = thread.submit(smollm.client.generate, "lorem ipsum 1 " * 590_000)
        overtakers = 0
        while not huge.done():
            smollm.client.generate("Once", max_tokens=1)
            overtakers += 1
    with pytest.raises(ClientError, match=r"the prompt has \d{7} tokens"):
        huge.result()
    # At most a few get by while it is still on its way.
    assert overtakers >= 10


@pytest.mark.slow
def test_a_grammar_that_is_too_slow_to_follow_fails_alone(smollm):
    fields = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    expected = smollm.client.generate(**fields).text
    with ThreadPoolExecutor(1) as thread:
        bystander = thread.submit(smollm.client.generate, **fields)
        ambiguous = "start: x\nx: x x x | x x | /[a-z ]/"
        status, _, answer = smollm.complete(**fields, n=127, guided_grammar=ambiguous)
    assert status == 400 and "the grammar failed midway" in answer["error"]["message"]
    assert bystander.result().text == expected


def resident(triton):
    return sum(process.memory_info().rss for process in triton.server.processes())


def test_clients_that_stop_reading_hold_no_seat_for_good_and_cost_little(narrow):
    long = {"context_overflow": "roll", "max_tokens": 10_000, "stream": True}
    before, completed = resident(narrow), narrow.metric("requests_completed_total")
    with ExitStack() as stalled:
        stream = stalled.enter_context(narrow.client._start("count", long))
        for service, path, prompt in (
            ("http", "/v2/models/ensemble/generate_stream", "text_input"),
            ("openai", "/v1/completions", "prompt"),
        ):
            body = json.dumps({prompt: "count", **long}).encode()
            stalled.enter_context(posted(narrow, service, path, body))
        wait_for(lambda: narrow.metric("requests_running") == 3)
        assert len(narrow.client.generate("count", max_tokens=50).token_ids) == 50
        wait_for(lambda: narrow.metric("requests_completed_total") == completed + 4, 240)
        assert resident(narrow) - before < 30e6
        assert sum(len(piece.token_ids) for piece in stream) == 10_000


@pytest.mark.slow
def test_the_gateway_gives_up_on_a_client_that_takes_nothing(narrow):
    body = json.dumps({"prompt": "count", "stream": True, **ENDLESS}).encode()
    cancelled = narrow.metric("requests_cancelled_total")
    with posted(narrow, "openai", "/v1/completions", body):
        wait_for(lambda: narrow.metric("requests_cancelled_total") == cancelled + 1, 120)
