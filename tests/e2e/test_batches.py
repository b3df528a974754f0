"""Several prompts in one request to the ensemble, and the inputs beyond NVIDIA's."""

import json
import math
import re
from contextlib import suppress

import numpy as np
import psutil
import pytest

from headrace import LLM, SamplingParams
from headrace_client import ClientError
from tests.support.checkpoints import PIECES, SMOLLM, piece_ids
from tests.support.triton import column, wait_for

PROMPTS = [b"count", b"wide", b"x spaces"]
ONLY_A = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a"}


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_has_its_own_settings_responses_and_index(script, stream):
    results = script.grpc_responses(
        text_input=column(PROMPTS, np.object_),
        max_tokens=column([9, 7, 1], np.int32),
        stop_words=np.array([[b" six", b" three"], [b"", b""], [b"", b""]], np.object_),
        stream=column([stream] * 3, bool),
    )
    texts, reasons = [b""] * 3, [[], [], []]
    for result in results:
        [[index]] = result.as_numpy("batch_index")
        texts[index] += result.as_numpy("text_output")[0]
        reasons[index] += filter(None, result.as_numpy("finish_reason"))
        assert result.as_numpy("num_input_tokens").tolist() == [[[2, 2, 4][index]]]
    assert texts == [b" one two", "龜🫠".encode(), b" Hello"]
    assert reasons == [[b"stop"], [b"length"], [b"length"]]
    assert len(results) >= 3 if stream else len(results) == 3


def test_the_engine_alone_takes_a_padded_batch(script):
    prompts = np.array([[*piece_ids("▁count"), -1], piece_ids("<s>", "▁spaces")], np.int32)
    results = script.grpc_responses(
        "engine", input_ids=prompts, max_tokens=column([1, 1], np.int32)
    )
    answers = {r.as_numpy("batch_index").item(): r.as_numpy("output_ids").item() for r in results}
    assert [answers[0], answers[1]] == piece_ids("▁one", "▁Hello")


def test_the_client_sends_texts_or_ids_as_a_batch(smollm):
    prompts, fields = ["Once upon", "The capital of France is"], {"seed": 1, "temperature": 1.0}
    expected = LLM(SMOLLM).generate(prompts, SamplingParams(n=2, max_tokens=6, **fields))
    fields |= {"num_return_sequences": 2, "max_tokens": 6}
    for given in ({"prompt": prompts}, {"input_ids": [e.prompt_token_ids for e in expected]}):
        results = smollm.client.generate_all(**given, **fields)
        assert [(each.batch_index, each.index, each.text) for each in results] == [
            (number, output.index, output.text)
            for number, result in enumerate(expected)
            for output in result.outputs
        ]


def test_one_bad_prompt_refuses_the_batch_and_is_named(script):
    before = script.metric("prompt_tokens_total")
    for prompts, problem in (
        (["count", ""], "^prompt 1: text_input is ''"),
        (["count", "wide", "x" * 5000], "^prompt 2: the prompt has 5002 tokens"),
    ):
        with pytest.raises(ClientError, match=problem):
            script.client.generate_all(prompts)
    assert script.metric("prompt_tokens_total") == before


def test_a_failure_of_one_prompt_stops_the_others_and_comes_last(smollm):
    [only_choice] = smollm.client.generate("Once", max_tokens=1, **ONLY_A).token_ids
    nothing = json.dumps({only_choice: -math.inf}).encode()
    before = smollm.metric("generated_tokens_total")
    *results, error = smollm.grpc_responses(
        text_input=column([b"Once", b"Twice"], np.object_),
        ignore_eos=column([True, True], bool),
        stream=column([True, True], bool),
        logit_bias=column([b"", nothing], np.object_),
        **{name: column([b"", value.encode()], np.object_) for name, value in ONLY_A.items()},
    )
    assert "no token could be chosen" in error.message()
    assert all(result.as_numpy("batch_index").item() == 0 for result in results)
    assert smollm.metric("generated_tokens_total") - before < 200


def test_a_cancel_frees_every_prompt(smollm):
    with smollm.client._start(["Once"] * 12, {"max_tokens": 700, "ignore_eos": True}):
        wait_for(lambda: smollm.metric("requests_waiting") == 4)
    wait_for(smollm.is_idle, 2)


def test_max_tokens_0_only_scores_the_prompt(script):
    fields = {"return_prompt_log_probs": True, "exclude_input_in_output": False}
    answer = script.client.generate("count one", max_tokens=0, num_top_log_probs=1, **fields)
    assert (answer.text, answer.token_ids, answer.finish_reason) == ("count one", [], "length")
    first, second, third = answer.prompt_top_logprobs
    start = {"id": 1, "text": "<s>", "bytes": list(b"<s>"), "special": True}
    assert first == [start | {"logprob": None, "rank": None}]
    assert [(each["text"], each["rank"]) for each in third] == [(" one", 1)]
    assert answer.prompt_logprobs == [second[0]["logprob"], third[0]["logprob"]]
    assert second[0]["logprob"] == pytest.approx(-math.log(len(PIECES)))


def test_stop_token_ids_end_a_sequence_beside_the_models_own(script):
    assert script.client.generate("count", stop_token_ids=piece_ids("▁three")).text == " one two"
    assert script.client.generate("spaces", stop_token_ids=[9]).text == " Hello  world!"


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("json", None, r"\s*\{.*"),
        ("json_schema", {"type": "array", "items": {"const": 7}, "maxItems": 2}, r"\[[7,\s]*\]"),
        ("regex", r"[a-c]{3}\d", r"[a-c]{3}\d"),
        ("choice", ["left", "right"], "left|right"),
        ("ebnf_grammar", 'root ::= "(" ("x" | "y") ")"', r"\([xy]\)"),
    ],
)
def test_guided_decoding(smollm, kind, guide, pattern):
    fields = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    text = smollm.client.generate("Once upon a", max_tokens=12, **fields).text
    assert re.fullmatch(pattern, text, re.S)


def _stopped_trial(script, choices):
    """A request, and the process that tries its grammar, unless that was too quick to catch."""
    fields = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": choices}
    before = script.metric("prompt_tokens_total")
    request = script.client.stream("count", **fields)
    while script.metric("prompt_tokens_total") == before:
        if trial := script.server.roles().get("grammar trial"):
            with suppress(psutil.NoSuchProcess):
                trial.suspend()
                wait_for(lambda: trial.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
                if trial.status() == psutil.STATUS_STOPPED:
                    return request, trial
    return request, None


def test_a_grammar_that_compiles_holds_up_no_other_arrival(script):
    for attempt in range(10):
        choices = [f"choice {attempt} number {number}" for number in range(1000)]
        slow, trial = _stopped_trial(script, choices)
        if trial:
            break
        list(slow)
    try:
        assert script.client.generate("count", max_tokens=1).text == " one"
    finally:
        trial.resume()
    # Had the plain request waited, the trial would have run out of time.
    assert "".join(piece.text for piece in slow) in choices


def test_echo_prompt_is_the_default_that_a_request_may_overrule(guarded):
    assert guarded.generate(text_input="wide")["text_output"] == "wide龜🫠 done"
    assert guarded.client.generate("wide", exclude_input_in_output=True).text == "龜🫠 done"
    assert guarded.openai.completions.create(model="", prompt="wide").choices[0].text == "龜🫠 done"
