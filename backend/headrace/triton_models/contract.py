"""Every tensor, declared once. The `config.pbtxt` files and the docs' tables come from here.

Names are those of NVIDIA's TensorRT-LLM back end, with a few additions.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    help: str
    # Without the batch dimension.
    dims: tuple[int, ...] = (1,)
    # The field of SamplingParams that takes the value as it is.
    field: str | None = None


def _sampling(name: str, datatype: str, help: str, dims: tuple[int, ...] = (1,)) -> TensorSpec:
    return TensorSpec(name, datatype, help, dims, field=name)


_LIST = (-1,)

PROMPT_INPUTS = (
    TensorSpec("text_input", "STRING", "The prompt, used as it is, with no chat template."),
    TensorSpec("messages", "STRING", "Instead of `text_input`: chat messages, as one JSON string."),
)

GENERATION_INPUTS = (
    TensorSpec("stream", "BOOL", "Send tokens as they come. Default false: one response."),
    _sampling("max_tokens", "INT32", "Most tokens to generate."),
    _sampling("min_tokens", "INT32", "Fewest tokens to generate."),
    TensorSpec("min_length", "INT32", "Old name of `min_tokens`.", field="min_tokens"),
    _sampling("temperature", "FP32", "0 is greedy; above 0 samples."),
    _sampling("top_k", "INT32", "0 or -1 is no limit."),
    _sampling("top_p", "FP32", "0 or less counts as not given."),
    _sampling("min_p", "FP32", "From 0 to 1."),
    _sampling("seed", "UINT64", "Without one, a random seed."),
    TensorSpec("random_seed", "UINT64", "Old name of `seed`.", field="seed"),
    _sampling("repetition_penalty", "FP32", "1 is none."),
    _sampling("presence_penalty", "FP32", "0 is none."),
    _sampling("frequency_penalty", "FP32", "0 is none."),
    TensorSpec("stop_words", "STRING", "Stop strings; empty ones are skipped.", _LIST, "stop"),
    _sampling("bad_words", "STRING", "Words to ban; empty ones are skipped.", _LIST),
    TensorSpec("logit_bias", "STRING", 'JSON from token ids to biases: `{"42": -5}`.'),
    TensorSpec("embedding_bias_words", "STRING", "Words whose tokens get a bias.", _LIST),
    TensorSpec("embedding_bias_weights", "FP32", "One bias for each of those words.", _LIST),
    TensorSpec("end_id", "INT32", "Replaces the model's end-of-sequence tokens; -1 is none."),
    _sampling("ignore_eos", "BOOL", "No token ends the sequence."),
    TensorSpec("num_return_sequences", "INT32", "Sequences for the one prompt.", field="n"),
    TensorSpec("return_log_probs", "BOOL", "Fill `output_log_probs` and `cum_log_probs`."),
    TensorSpec("return_prompt_log_probs", "BOOL", "Fill `prompt_log_probs`."),
    _sampling("context_overflow", "STRING", "`error` or `roll`. Default: the server's option."),
    TensorSpec(
        "exclude_input_in_output", "BOOL", "Default true. False puts the prompt before the text."
    ),
    TensorSpec("beam_width", "INT32", "Must be 1: there is no beam search."),
    TensorSpec("length_penalty", "FP32", "No effect: it belongs to beam search."),
    TensorSpec("pad_id", "INT32", "No effect: batches are not padded."),
    TensorSpec("return_num_input_tokens", "BOOL", "No effect: the count is always sent."),
    TensorSpec("return_num_output_tokens", "BOOL", "No effect: the count is always sent."),
)

TEXT_OUTPUT = TensorSpec(
    "text_output", "STRING", "`[S]`. The text; in a stream, only what is new.", _LIST
)
TOKEN_OUTPUTS = (
    TensorSpec(
        "finish_reason", "STRING", "`[S]`. `stop`, `length` or `capacity`; empty until then.", _LIST
    ),
    TensorSpec("output_ids", "INT32", "`[1,S,T]`. The new token ids, padded with -1.", (-1, -1)),
    TensorSpec(
        "output_log_probs", "FP32", "`[1,S,T]`, padded with 0. T is 0 unless asked for.", (-1, -1)
    ),
    TensorSpec("cum_log_probs", "FP32", "`[1,S]`. The sum so far; 0 unless asked for.", _LIST),
    TensorSpec(
        "prompt_log_probs",
        "FP32",
        "`[1,P]`. If asked for, of each prompt token but the first, with sequence 0's first token.",
        _LIST,
    ),
    TensorSpec("num_input_tokens", "INT32", "`[1,1]`. The prompt's length, on every response."),
    TensorSpec("num_output_tokens", "INT32", "`[1,S]`. Tokens in this response.", _LIST),
    TensorSpec("sequence_index", "INT32", "`[1,S]`. Which of the request's sequences.", _LIST),
)

INPUT_IDS = TensorSpec("input_ids", "INT32", "The prompt's token ids.", _LIST)

# These two pass between the engine and the detokenizer only; relay.py says why.
RELAY = TensorSpec("relay", "STRING", "Internal.")
CANCEL_KEY = TensorSpec("cancel_key", "STRING", "Internal.")

# The parameter that tells the tokenizer and the detokenizer which model is their engine.
ENGINE_PARAMETER = "engine_model"
# Marks our own lines in Triton's log.
LOG_PREFIX = "[headrace] "
