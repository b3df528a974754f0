"""Reads the inputs of TensorRT-LLM's LLM API model into what the engine takes."""

from collections.abc import Mapping
from typing import Any

from headrace.errors import InvalidRequestError, bad_field, brief
from headrace.sampling_params import FIELDS, MODEL_FIELDS, SamplingParams, checked_field
from headrace.triton_models.contracts.lora import adapter_name, refuse_weights
from headrace.triton_models.contracts.prompt_request import PromptRequest
from headrace.triton_models.contracts.tensors import LLMAPI

_SAMPLING = "sampling_param_"
_FIELDS = [name for name in FIELDS if any(each.name == _SAMPLING + name for each in LLMAPI.inputs)]
_EXCLUDE_INPUT = _SAMPLING + "exclude_input_from_output"
_IDLE_VALUES = {
    _SAMPLING + "best_of": (1, "there is no choosing among sequences"),
    _SAMPLING + "return_perf_metrics": (False, "those figures are not sent"),
    "stop": (False, "a request is stopped by a cancel"),
}
# TensorRT-LLM's own, which take no notice of the model's generation_config.json.
_DEFAULTS = MODEL_FIELDS | {"max_tokens": 32}


def is_llmapi(inputs: Mapping[str, Any]) -> bool:
    return LLMAPI.prefix + "text_input" in inputs


def read_llmapi_prompt(inner: Mapping[str, Any], parameters: Mapping[str, Any]) -> PromptRequest:
    inputs = {name.removeprefix(LLMAPI.prefix): value for name, value in inner.items()}
    refuse_weights(parameters)
    for name in parameters:
        if name.startswith((_SAMPLING, "lora_")) or name in _FIELDS or name == "stream":
            raise _unknown(name)
    fields = _fields(inputs)
    samples = fields.get("top_k", 0) > 1 or fields.get("top_p", 1) < 1
    fields = _DEFAULTS | {"temperature": float(samples)} | fields
    fields["lora_name"] = adapter_name(inputs)
    extras = [spec.name for spec in LLMAPI.outputs if inputs.get("return_" + spec.name)]
    if "cumulative_logprob" in extras:
        fields["logprobs"] = 0
    stream = inputs.get("streaming", False)
    echo = "" if stream or inputs.get(_EXCLUDE_INPUT) else inputs["text_input"]
    return PromptRequest(
        inputs["input_ids"], SamplingParams(**fields), stream, echo, extras, contract="llmapi"
    )


def split_parameters(parameters: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """This contract's names reach the ensemble as parameters. Gives its inputs, and the rest."""
    ours = {n: v for n, v in parameters.items() if n.startswith(_SAMPLING) or n == "streaming"}
    for name in ours.keys() - {spec.name for spec in LLMAPI.inputs}:
        raise _unknown(name)
    inputs = {"stop_words" if name == "stop" else name: v for name, v in _fields(ours).items()}
    for theirs, name in (("streaming", "stream"), (_EXCLUDE_INPUT, "exclude_input_in_output")):
        if theirs in ours:
            inputs[name] = checked_field("ignore_eos", ours[theirs], shown_as=theirs)
    return inputs, {name: value for name, value in parameters.items() if name not in ours}


def _fields(inputs: Mapping[str, Any]) -> dict[str, Any]:
    for name, (idle, reason) in _IDLE_VALUES.items():
        if inputs.get(name, idle) != idle:
            raise bad_field(name, inputs[name], f"{str(idle).lower()} or left out, since {reason}")
    given = {name: inputs[_SAMPLING + name] for name in _FIELDS if _SAMPLING + name in inputs}
    if given.get("top_p") == 0:  # as in the ensemble, that is not given
        del given["top_p"]
    return {name: checked_field(name, value, _SAMPLING + name) for name, value in given.items()}


def _unknown(name: str) -> InvalidRequestError:
    names = ", ".join(spec.name for spec in LLMAPI.inputs if spec.name.startswith(_SAMPLING))
    return InvalidRequestError(f"there is no input {brief(name)}; use streaming, or one of {names}")
