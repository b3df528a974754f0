"""The contract of TensorRT-LLM's LLM API model."""

import numpy as np
import pytest

from tests.support.triton import strict_json

MODEL = "tensorrt_llm"


def test_an_answer_starts_with_its_prompt_and_has_the_outputs_that_were_asked_for(script):
    answer = script.generate(MODEL, text_input="count", sampling_param_max_tokens=2)
    assert answer["text_output"] == "count one two" and "finish_reason" not in answer
    answer = script.generate(
        MODEL,
        text_input="count",
        sampling_param_stop=["nothing", " three"],
        sampling_param_exclude_input_from_output=True,
        return_finish_reason=True,
        return_stop_reason=True,
        return_cumulative_logprob=True,
    )
    said = [answer[name] for name in ("text_output", "finish_reason", "stop_reason")]
    assert said == [" one two", "stop", " three"] and answer["cumulative_logprob"] <= 0


def test_a_stream_repeats_the_text_so_far(narrow):
    body = {"text_input": "count", "streaming": True, "return_finish_reason": True}
    with narrow.open("generate_stream", body | {"sampling_param_max_tokens": 500}, MODEL) as answer:
        events = [strict_json(line[6:]) for line in answer if line.strip()]
    texts = [event["text_output"] for event in events]
    whole = narrow.client.generate("count", max_tokens=500).text
    assert len(texts) > 1 and texts[-1] == whole and all(map(whole.startswith, texts))
    assert [event["finish_reason"] for event in events] == ["None"] * (len(texts) - 1) + ["length"]


def test_over_grpc_its_tensors_have_no_batch_dimension_and_the_default_is_32_tokens(narrow):
    prompt, excluded = np.array([b"count"], np.object_), np.array([True])
    [result] = narrow.grpc_responses(
        MODEL, text_input=prompt, sampling_param_exclude_input_from_output=excluded
    )
    expected = narrow.client.generate("count", max_tokens=32).text
    assert result.as_numpy("text_output").tolist() == [expected.encode()]


@pytest.mark.parametrize("model", ["ensemble", "ensemble_unary"])
def test_the_ensemble_honours_its_names_too(script, model):
    answer = script.generate(model, text_input="count", sampling_param_max_tokens=2)
    assert answer["text_output"] == " one two"


@pytest.mark.parametrize("model", [MODEL, "ensemble"])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("sampling_param_best_of", 2),
        ("sampling_param_return_perf_metrics", True),
        ("sampling_param_top_p", 7),
        ("sampling_param_max_tokens", 2**32 + 1),
        ("sampling_param_min_p", 0.5),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(script, model, field, value):
    status, message = script.refusal({"text_input": "count", field: value}, model=model)
    assert status == 400 and field in message
