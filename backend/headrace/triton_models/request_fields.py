"""Reads a request's input values into what the engine takes."""

import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from headrace.engine.intake import Intake
from headrace.errors import InvalidRequestError, bad_field, brief
from headrace.sampling_params import SamplingParams, checked_bias, checked_field, whole_number
from headrace.triton_models.contract import GENERATION_INPUTS, PROMPT_INPUTS

_INPUT_NAMES = [spec.name for spec in (*PROMPT_INPUTS, *GENERATION_INPUTS)]
# What other servers call our inputs.
_OTHER_NAMES = {
    "do_sample": "temperature",
    "logprobs": "return_log_probs",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n": "num_return_sequences",
    "prompt": "text_input",
    "prompt_logprobs": "return_prompt_log_probs",
    "request_output_len": "max_tokens",
    "stop": "stop_words",
    "stop_token_ids": "end_id",
}
_UNSUPPORTED = ("guided_decoding_guide", "guided_decoding_guide_type", "sampling_parameters")


def check_parameters(names: Iterable[str]) -> None:
    """Refuses a request parameter that was surely meant as an input.

    On /generate, Triton turns any unknown key into a parameter. Some clients send keys of their
    own, so the rest are let through.
    """
    for name in names:
        if name in _UNSUPPORTED:
            raise InvalidRequestError(f"{name} is not supported; leave it out")
        if name in _INPUT_NAMES:
            raise InvalidRequestError(f"{name} came as a parameter; send it as an input tensor")
        close = difflib.get_close_matches(name[:100], _INPUT_NAMES, n=1, cutoff=0.8)
        if meant := _OTHER_NAMES.get(name) or next(iter(close), None):
            raise InvalidRequestError(f"there is no input {brief(name)}; did you mean {meant}?")


def sampling_params(inputs: Mapping[str, Any], intake: Intake) -> SamplingParams:
    if inputs.get("beam_width", 1) != 1:
        wanted = "1, since there is no beam search; use num_return_sequences to get several"
        raise bad_field("beam_width", inputs["beam_width"], wanted)
    fields: dict[str, Any] = {}
    for spec in GENERATION_INPUTS:
        value = inputs.get(spec.name)
        if spec.field is None or value is None or (spec.name == "top_p" and value <= 0):
            continue
        value = checked_field(spec.field, value, shown_as=spec.name)
        if fields.setdefault(spec.field, value) != value:
            raise bad_field(spec.name, value, f"left out or equal to {spec.field}, its new name")
    if "end_id" in inputs and not fields.get("ignore_eos"):
        end_id = whole_number("end_id", inputs["end_id"], -1, intake.vocab_size - 1)
        fields.update(ignore_eos=True, stop_token_ids=[end_id] if end_id >= 0 else [])
    if inputs.get("return_log_probs"):
        fields["logprobs"] = 0
    if inputs.get("return_prompt_log_probs"):
        fields["prompt_logprobs"] = 0
    return SamplingParams(**fields, logit_bias=_biases(inputs, intake))


def _biases(inputs: Mapping[str, Any], intake: Intake) -> dict[int, float]:
    text = inputs.get("logit_bias") or "{}"
    try:
        by_id = {int(token): bias for token, bias in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        raise bad_field("logit_bias", text, 'JSON such as {"42": -5}') from None
    biases: dict[int, float] = checked_field("logit_bias", by_id)

    words = inputs.get("embedding_bias_words", [])
    weights = inputs.get("embedding_bias_weights", [])
    if (any(words) or any(weights)) and len(words) != len(weights):
        wanted = f"{len(words)} numbers, one for each of embedding_bias_words"
        raise bad_field("embedding_bias_weights", weights, wanted)
    for word, weight in zip(words, weights, strict=False):
        bias = checked_bias("a weight in embedding_bias_weights", weight)
        for token in intake.text_for("embedding_bias_words").encode(word, add_special_tokens=False):
            biases[token] = biases.get(token, 0.0) + bias
    return biases
