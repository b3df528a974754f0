"""Text in and out of the ensemble, on a model that says what it is scripted to."""

import json

import numpy as np
import pytest

from tests.support.checkpoints import piece_ids
from tests.support.triton import as_list, scalar


def said(triton, **body):
    """Text, ids and finish reason, which must be the same streamed and not."""
    whole, events = triton.generate(**body), triton.generate_stream(**body)
    assert "".join(event["text_output"] for event in events) == whole["text_output"]
    ids = as_list(whole["output_ids"])
    assert [token for event in events for token in as_list(event["output_ids"])] == ids
    assert [e["finish_reason"] for e in events if e["finish_reason"]] == [whole["finish_reason"]]
    return whole["text_output"], ids, whole["finish_reason"]


@pytest.mark.parametrize(
    ("max_tokens", "text"),
    [(3, "龜"), (7, "龜🫠"), (9, "龜🫠 done"), (1, "\ufffd"), (5, "龜\ufffd\ufffd")],
)
def test_characters_that_span_tokens(script, max_tokens, text):
    assert said(script, text_input="wide", max_tokens=max_tokens)[0] == text


def test_no_space_is_lost_the_first_included(script):
    assert said(script, text_input="spaces")[0] == " Hello  world!"


def test_a_stop_string_over_three_tokens_is_not_sent_and_halts_the_engine(script):
    before = script.metric("generated_tokens_total")
    ids = piece_ids("▁one", "▁two", "▁three", "▁four")
    assert said(script, text_input="count", stop_words=["wo three f", ""]) == (
        " one t",
        ids,
        "stop",
    )
    assert script.metric("generated_tokens_total") == before + 2 * len(ids)


def test_text_held_for_a_stop_string_comes_out_at_the_end(script):
    answer = said(script, text_input="count", stop_words=["two three"], max_tokens=2)
    assert answer == (" one two", piece_ids("▁one", "▁two"), "length")


def test_a_template_that_writes_bos_gives_one_bos(script):
    messages = json.dumps([{"role": "user", "content": " Hello"}])
    expected = piece_ids("<s>", "<user>", "▁Hello", "<end>", "<assistant>")
    assert script.generate("tokenizer", messages=messages)["input_ids"] == expected
    answer = script.generate(messages=messages)
    assert (answer["num_input_tokens"], answer["text_output"]) == (len(expected), " Sure")


@pytest.mark.parametrize(("prompt", "end"), [("count", "</s>"), ("spaces", "<end>")])
def test_any_end_token_stops_and_ignore_eos_ignores_all(script, prompt, end):
    _, ids, reason = said(script, text_input=prompt)
    assert (ids[-1:], reason) == (piece_ids(end), "stop")
    for ignoring in ({"ignore_eos": True}, {"end_id": -1}):
        text, more, reason = said(script, text_input=prompt, max_tokens=len(ids) + 2, **ignoring)
        assert (more[:-2], reason) == (ids, "length")
        assert text.endswith(" after more")


def test_end_id_replaces_the_end_tokens(script):
    [more] = piece_ids("▁more")
    text, ids, reason = said(script, text_input="spaces", end_id=more)
    assert (text, ids[-1], reason) == (" Hello  world! after", more, "stop")


def test_the_prompt_is_echoed_only_when_asked_for(script):
    answer = said(script, text_input="count", max_tokens=2, exclude_input_in_output=False)
    assert answer[0] == "count one two"


def test_a_prompt_that_is_not_utf8_is_refused_by_name(script):
    status, error = script.refusal(b'{"text_input": "ab\xff"}')
    assert status == 400 and "text_input" in error and "UTF-8, but byte 2" in error
    [error] = script.grpc_responses(text_input=scalar(b"\xff", np.object_))
    assert "text_input" in error.message() and "UTF-8" in error.message()
