"""Catches a request's mistaken names."""

from collections.abc import Mapping

from headrace.errors import InvalidRequestError, brief, did_you_mean
from headrace.triton_models.contracts.lora import refuse_weights
from headrace.triton_models.contracts.tensors import GENERATION_INPUTS, PROMPT_INPUTS

_INPUT_NAMES = [spec.name for spec in (*PROMPT_INPUTS, *GENERATION_INPUTS)]
# What other servers call our inputs.
_OTHER_NAMES = {
    "do_sample": "temperature",
    "guided_choice": "guided_decoding_guide",
    "guided_grammar": "guided_decoding_guide",
    "guided_json": "guided_decoding_guide",
    "guided_regex": "guided_decoding_guide",
    "logprobs": "return_log_probs",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n": "num_return_sequences",
    "prompt": "text_input",
    "prompt_logprobs": "return_prompt_log_probs",
    "request_output_len": "max_tokens",
    "stop": "stop_words",
}
# How the names of TensorRT-LLM's inputs that we lack begin.
_UNSUPPORTED = (
    "decoder_text_input",
    "image_",
    "lora_",
    "no_repeat_ngram_size",
    "num_draft_tokens",
    "prompt_embedding_table",
    "prompt_table_extra_id",
    "prompt_vocab_size",
    "return_kv_cache_reuse_stats",
    "return_perf_metrics",
    "use_draft_logits",
    "video_",
)


def check_parameters(parameters: Mapping[str, object]) -> None:
    """Refuses a request parameter that was surely meant as an input.

    On /generate, Triton turns any unknown key into a parameter. Some clients send keys of their
    own, so the rest are let through.
    """
    refuse_weights(parameters)
    for name, value in parameters.items():
        if name.startswith(_UNSUPPORTED) and name not in _INPUT_NAMES:
            if value is False:  # it asks for nothing
                continue
            raise InvalidRequestError(f"{brief(name)} is not supported; leave it out")
        if name == "sampling_parameters":
            raise InvalidRequestError(
                f"{name} belongs to the vLLM contract; use that model, or send each as an input"
            )
        if name in _INPUT_NAMES:
            raise InvalidRequestError(
                f"{name} came as a parameter; send it as an input tensor", name
            )
        meant = f"did you mean {_OTHER_NAMES[name]}?" if name in _OTHER_NAMES else None
        if hint := meant or did_you_mean(name, _INPUT_NAMES, cutoff=0.8):
            raise InvalidRequestError(f"there is no input {brief(name)}; {hint}")
