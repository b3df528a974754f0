"""Whatever the model would rather say, the answer has the form that was asked for."""

import calendar
import json
import re

import jsonschema
import pytest
import transformers

from headrace import (
    LLM,
    EngineError,
    InvalidRequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from headrace.scheduling.costs import StepCosts
from headrace.text import grammar_trial
from tests.support.checkpoints import (
    PIECES,
    SMOLLM,
    edit_json,
    piece_ids,
    sentencepiece_tokenizer,
    tiny_llama,
)
from tests.support.engines import assert_idle, stats
from tests.support.schemas import SCHEMAS, SMALL, array, chain, record

END, OTHER_END = piece_ids("</s>", "<end>")
COMPACT = {"x-guidance": {"whitespace_flexible": False, "whitespace_pattern": None}}


def ask(llm, form, prompt="count", **fields):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**form), **fields)
    return llm.generate(prompt, params)[0].outputs


def byte(character):
    return piece_ids(f"<0x{ord(character):02X}>")[0]


def babbler_folder(folder, padding=45):
    """A random model with no end token, whose vocabulary is padded beyond the tokenizer's."""
    return sentencepiece_tokenizer(tiny_llama(folder, vocab_size=len(PIECES) + padding))


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    return LLM(babbler_folder(tmp_path_factory.mktemp("babbler")))


@pytest.fixture(scope="module")
def script(scripted):
    return LLM(scripted)


@pytest.fixture(scope="module")
def smollm():
    return LLM(SMOLLM, max_model_len=512)


@pytest.mark.parametrize("model", [pytest.param("smollm", marks=pytest.mark.slow), "babbler"])
def test_200_sampled_answers_all_validate(request, model):
    llm = request.getfixturevalue(model)
    params = [
        SamplingParams(
            n=10,
            max_tokens=200,
            temperature=1,
            seed=seed,
            structured_outputs=StructuredOutputsParams(json=schema),
        )
        for seed, schema in enumerate(SCHEMAS)
    ]
    results = llm.generate(["Here is an example, as JSON:\n"] * len(SCHEMAS), params)
    texts = []
    for schema, result in zip(SCHEMAS, results, strict=True):
        for output in result.outputs:
            assert output.finish_reason == "stop", output.text
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(output.text), schema, format_checker=checker)
            texts.append(output.text)
    assert len(texts) == 200 and len(set(texts)) > 150
    assert_idle(llm)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}-[a-z/]{2,4}"}, r"[0-9]{3}-[a-z/]{2,4}"),
        ({"regex": "( one| two){2}"}, "( one| two){2}"),
        ({"regex": "one|two"}, "one|two"),
        ({"regex": ""}, ""),
        ({"choice": ["a", "a|b", '"\n\\', " 龜🫠"]}, r'a|a\|b|"\n\\| 龜🫠'),
        ({"choice": ["", "\x7f\0"]}, "|\x7f\0"),
        ({"choice": [f"item {number}" for number in range(20000)]}, r"item \d{1,5}"),
        ({"choice": ["</s>", "<end>"]}, "</s>|<end>"),
        ({"grammar": 'start: N ("+" N)~2\nN: /[0-9]/'}, r"\d\+\d\+\d"),
        ({"grammar": 'root ::= "x" digit digit?\ndigit ::= [0-9]'}, r"x\d\d?"),
        ({"json": '{"enum": [1, 12]}'}, "1|12"),
    ],
)
@pytest.mark.parametrize("model", ["smollm", "babbler"])
def test_the_text_fits_to_the_character(request, model, form, pattern):
    for output in ask(request.getfixturevalue(model), form, n=8, temperature=3, seed=0):
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"


@pytest.mark.parametrize("prompt", [["<s>"], ["<s>", "▁count"], ["▁count", "<assistant>"]])
@pytest.mark.parametrize("text", ["one", " one", "  one"])
def test_sentencepiece_neither_adds_nor_drops_a_first_space(script, prompt, text):
    assert ask(script, {"choice": [text]}, piece_ids(*prompt))[0].text == text


def test_a_recursive_schema(babbler):
    schema = record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}) | COMPACT
    texts = [each.text for each in ask(babbler, {"json": schema}, n=20, temperature=2, seed=0)]
    depths = {text.count("next") for text in texts}
    assert set(texts) == {'{"next":' * depth + "null" + "}" * depth for depth in depths}
    assert len(depths) > 2


@pytest.mark.parametrize("year", [1900, 2000, 2018, 2024])
def test_dates_know_leap_years(script, year):
    day = {"type": "string", "format": "date", "pattern": f"^{year}-02-2[89]"}
    schema = record(const=day, same={"const": {"format": "date"}})
    [output] = ask(script, {"json": schema}, logit_bias={byte("9"): 100})
    last = f"{year}-02-{28 + calendar.isleap(year)}"
    assert json.loads(output.text) == {"const": last, "same": {"format": "date"}}


def test_any_json_object(smollm):
    [output] = ask(smollm, {"json_object": True}, "A small JSON object with only a name:\n")
    assert isinstance(json.loads(output.text), dict) and output.finish_reason == "stop"


def test_a_grammar_that_allows_what_the_model_would_say_changes_nothing(script):
    plain = script.generate("count")[0].outputs
    assert ask(script, {"regex": "[a-z ]*"}) == plain and plain[0].text.startswith(" one two")


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_each_end_token_waits_until_the_text_is_complete(script, end):
    [output] = ask(script, {"regex": "a{3,}"}, logit_bias={end: 100})
    assert (output.text, output.stop_reason) == ("aaa", end)


@pytest.mark.parametrize(
    ("fields", "text", "stopped_by"),
    [
        ({"min_tokens": 4}, "aaaa", END),
        ({"min_tokens": 50}, "aaaaaa", END),
        ({"ignore_eos": True}, "aaaaaa", END),
        ({"ignore_eos": True, "stop_token_ids": [byte("z")]}, "aaaaaa", byte("z")),
        ({"stop_token_ids": [byte("a")]}, None, None),
        ({"stop": "aa"}, "", "aa"),
        ({"max_tokens": 1}, "a", None),
    ],
)
def test_other_ways_to_end(script, fields, text, stopped_by):
    fields["logit_bias"] = {END: 100, byte("a"): 50}
    if text is None:
        with pytest.raises(EngineError, match="no token could be chosen"):
            ask(script, {"regex": "a{2,6}"}, **fields)
    else:
        [output] = ask(script, {"regex": "a{2,6}"}, **fields)
        assert (output.text, output.stop_reason) == (text, stopped_by)
    assert_idle(script)


def test_a_model_that_loves_whitespace_still_ends(script):
    blanks = dict.fromkeys([*map(byte, " \n\t\r"), *piece_ids("▁")], 100)
    [output] = ask(script, {"json": record(a=array(SMALL, 1, 1))}, logit_bias=blanks)
    assert output.finish_reason == "stop" and list(json.loads(output.text)) == ["a"]


def test_a_schema_may_ask_for_no_whitespace(babbler):
    [output] = ask(babbler, {"json": record(a={"const": 1}) | COMPACT}, logit_bias={byte("\n"): 99})
    assert output.text == '{"a":1}'


def test_a_tokenizer_with_more_tokens_than_the_model(tmp_path):
    folder = babbler_folder(tmp_path, padding=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"extra{number}" for number in range(70)])
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=len(PIECES) + 1)
    for output in ask(LLM(folder), {"regex": "[a-z0-9]{7}"}, n=4, temperature=1, seed=0):
        assert re.fullmatch("[a-z0-9]{7}", output.text) and output.finish_reason == "stop"


def test_steps_run_ahead_of_the_end_do_no_harm(script):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
    [choice] = script.input_processor.prepare([10], params).unfinished
    constraint = choice.request.guide.start()
    constraint.accept(byte("a"))
    for _ in range(3):
        assert int.from_bytes(constraint.mask(), "little") == 1 << END | 1 << OTHER_END
        constraint.accept(OTHER_END)
    assert choice.request.guide.failure is None


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({}, "exactly one of .* got none"),
        ({"regex": "a", "json_object": True}, "got json_object and regex"),
        ({"json": '{"type": '}, "json is .* valid JSON .*column 10"),
        ({"json": {"const": float("nan")}}, "valid JSON"),
        ({"json": "[]"}, "must be a JSON schema"),
        ({"json": {"type": "thing"}}, "Invalid type: thing"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": SMALL | {"minimum": 500}}, "minimum .* greater than maximum"),
        ({"json": {"$ref": "#/nowhere"}}, "/nowhere' does not exist"),
        ({"json": {"$ref": "#"}}, "no text fits it"),
        ({"json": chain(20000)}, "nested too deeply"),
        ({"json_object": "yes"}, "json_object is 'yes'"),
        ({"regex": "(a"}, r"the regex '\(a' cannot be used: .*unclosed group$"),
        ({"regex": "(" * 5000}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "\ud800"}, "valid UTF-8"),
        ({"choice": []}, "at least one"),
        ({"choice": "yes"}, "a list"),
        ({"choice": ["a", 1]}, "an item of choice is 1"),
        ({"grammar": "start: thing"}, 'unknown name: "thing"'),
        ({"grammar": "hello"}, "Expected ::="),
        ({"grammar": "hello " * 1000}, "Expected ::="),
        ({"grammar": "root ::= " + "(" * 2000}, "recursion"),
    ],
)
def test_a_malformed_request_is_refused_with_the_reason(script, form, reason):
    with pytest.raises(InvalidRequestError, match=reason) as refusal:
        ask(script, form)
    assert len(str(refusal.value)) < 700 and "\n" not in str(refusal.value)
    assert_idle(script)


def test_large_grammars_work_unless_they_take_too_long(script, monkeypatch):
    assert ask(script, {"json": chain(300)})[0].text == "7"
    monkeypatch.setattr(grammar_trial, "_SECONDS", 0.5)
    with pytest.raises(InvalidRequestError, match=r"takes over 0\.5 seconds"):
        ask(script, {"regex": "a?" * 100_000})


def test_it_needs_a_tokenizer_and_the_right_type(tiny):
    llm = LLM(tiny)
    llm.input_processor.warm_up()
    with pytest.raises(InvalidRequestError, match="structured output needs a tokenizer"):
        ask(llm, {"regex": "a"}, [10])
    with pytest.raises(InvalidRequestError, match="must be a StructuredOutputsParams"):
        SamplingParams(structured_outputs={"regex": "a"})


def test_a_grammar_that_fails_midway_ends_in_an_error(script):
    too_ambiguous = "\n".join(f'b{n}: "b" "{n}" b{n}?' for n in range(3000))
    branches = " | ".join(f"b{n}" for n in range(3000))
    with pytest.raises(InvalidRequestError, match=r"the grammar failed midway: .*items"):
        ask(script, {"grammar": f"start: /[xy]/ /[xy]/ /[xy]/ ({branches})\n{too_ambiguous}"})
    assert_idle(script)


def test_a_grammar_may_be_slow_at_times_but_not_all_along(script):
    params = SamplingParams(n=2, structured_outputs=StructuredOutputsParams(regex="a+"))
    first, second = script.input_processor.prepare([10], params).unfinished
    guide = first.request.guide
    for seconds in [1.5, *[0.005] * 400] * 3:
        guide.charge(seconds)
    assert guide.failure is None and any(guide.start().mask())
    for _ in range(60):
        guide.charge(0.05)
    assert "over 10 ms a token" in guide.failure
    assert not any(second.request.guide.start().mask())


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts_and_preemption_change_nothing(scripted, script, monkeypatch, drafter):
    # As on a large model; on a tiny one, drafts never pay.
    monkeypatch.setattr(StepCosts, "seconds", lambda self, work: 10 * work.steps + work.tokens / 2)
    # The model says " more after" for ever, and so do the drafts, until the grammar interrupts.
    forms = [
        {"regex": "(( more after){5}[0-9] after){8}"},
        {"json": array({"type": "string", "pattern": "^( after more){6}$"}, 4, 4) | COMPACT},
    ]
    params = [
        SamplingParams(structured_outputs=StructuredOutputsParams(**form), logprobs=0, **fields)
        for form in forms
        for fields in ({}, {"temperature": 0.7, "seed": 1, "n": 2})
    ]
    prompts = [piece_ids("▁after")] * len(params)
    speculative = scripted if drafter == "model" else drafter
    llm = LLM(scripted, speculative=speculative, kv_cache_tokens=256)
    assert llm.generate(prompts, params) == script.generate(prompts, params)
    counts = stats(llm)
    assert 20 < counts.accepted_draft_tokens < counts.draft_tokens and counts.preemptions > 0
    assert_idle(llm)
