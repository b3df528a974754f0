"""What a request may ask of the engine, declared once.

A field's check, its tensor, its place in each API and its row in the docs all come from here.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from numbers import Real
from typing import Any, NamedTuple, get_args

from headrace import request_limits
from headrace.errors import InvalidRequestError, about, bad_field, first_line
from headrace.validation import (
    FLAG,
    SHARE,
    Check,
    Rule,
    between,
    checked_text,
    json_depth,
    one_of,
    whole,
)

_FINITE_BIAS = Rule(float, "a number up to 1e30, or -inf", ge=-1e30, le=1e30)
_TOP_LOGPROBS = whole(0, request_limits.TOP_LOGPROBS.most)


def _phrase(name: str, value: Any) -> str:
    request_limits.PHRASE.check(name, len(checked_text(name, value)), "shorten it")
    return str(value)


def _phrase_or_none(name: str, value: Any) -> str:
    return "" if value is None else _phrase(name, value)


def phrases(name: str, value: Any, limit: request_limits.Limit) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value or ()
    if not isinstance(items, Sequence):
        raise bad_field(name, value, "text or a list of texts")
    limit.check(name, len(items))
    # Clients of the TensorRT-LLM contract send [""] for none.
    return tuple(item for item in items if _phrase(name, item))


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Sequence | None):
        raise bad_field(name, value, "a list of token ids")
    request_limits.WORDS.check(name, len(value or ()))
    return tuple(whole(0)(f"an id in {name}", item) for item in value or ())


def checked_bias(name: str, value: Any) -> float:
    is_ban = isinstance(value, Real) and value == -math.inf
    return -math.inf if is_ban else _FINITE_BIAS(name, value)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping | None):
        raise bad_field(name, value, "a mapping from token ids to numbers")
    request_limits.BIASES.check(name, len(value or ()))
    return {
        whole(0)(f"an id in {name}", token): checked_bias(f"{name}[{token}]", bias)
        for token, bias in (value or {}).items()
    }


def _kept_tokens(name: str, value: Any) -> int:
    if (count := whole(-1)(name, value)) == 0:
        raise bad_field(name, value, "at least 1, or -1 for as many as fit")
    return int(count)


def _definition(name: str, value: Any) -> str:
    request_limits.DEFINITION.check(name, len(checked_text(name, value).encode()), "shorten it")
    return str(value)


def _schema(name: str, value: Any) -> Any:
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(
            schema, allow_nan=False, ensure_ascii=False, separators=(",", ":")
        ).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_field(name, value, f"valid JSON ({first_line(error)})") from None
    if not isinstance(schema, dict):
        raise bad_field(name, value, 'a JSON schema, such as {"type": "object"}')
    request_limits.DEFINITION.check("the JSON schema", len(text), "shorten it")
    request_limits.NESTING.check("the JSON schema", json_depth(schema), "flatten it with $defs")
    return schema


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise bad_field(name, value, "a list of at least one text")
    choices = tuple(checked_text(f"an item of {name}", item) for item in value)
    _definition(name, ",".join(choices))
    return choices


def _field(
    default: Any, check: Check, help: str = "", otherwise: Any = MISSING, **more: Any
) -> Any:
    """A field with `otherwise` is by default the model's, and that where the model is silent."""
    metadata = {"check": check, "help": help, "otherwise": otherwise}
    made = {"default_factory": dict} if default == {} else {"default": default}
    return field(metadata=metadata, **made, **more)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the answer must have. Set exactly one."""

    json: dict[str, Any] | str | None = _field(None, _schema)
    json_object: bool = _field(False, lambda name, value: value is not None and FLAG(name, value))
    regex: str | None = _field(None, _definition)
    choice: Sequence[str] | None = _field(None, _choices)
    grammar: str | None = _field(None, _definition)

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not each.default:
                object.__setattr__(self, each.name, each.metadata["check"](each.name, value))
        given = [name for name, value in vars(self).items() if value not in (None, False)]
        if len(given) != 1:
            raise InvalidRequestError(
                f"structured output needs exactly one of {', '.join(vars(self))},"
                f" and got {' and '.join(given) or 'none'}"
            )


def _structure(name: str, value: Any) -> StructuredOutputsParams:
    if not isinstance(value, StructuredOutputsParams):
        raise bad_field(name, value, "a StructuredOutputsParams")
    return value


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. Names are vLLM's; docs/reference.md has each field's meaning.

    A field left at None comes from the model's `generation_config.json`. With nothing there,
    decoding is greedy and runs until an end-of-sequence token or the length limit.
    """

    n: int = _field(
        1,
        whole(1, request_limits.SEQUENCES.most),
        "Sequences for the prompt. They share its cache.",
    )
    max_tokens: int | None = _field(None, whole(1), "Most tokens to generate.", otherwise=None)
    min_tokens: int = _field(
        0, whole(0), "Until this many, end tokens are banned and stop strings do not match."
    )
    temperature: float | None = _field(
        None, between(0, 1e6), "Below 1e-5 is greedy.", otherwise=0.0
    )
    top_k: int | None = _field(
        None, whole(-1), "Keeps the k likeliest tokens; 0 or -1 is no limit.", otherwise=0
    )
    top_p: float | None = _field(
        None, SHARE, "Keeps the fewest likeliest tokens that reach this probability.", otherwise=1.0
    )
    min_p: float | None = _field(
        None,
        between(0, 1),
        "Keeps tokens at least this share as likely as the best.",
        otherwise=0.0,
    )
    seed: int | None = _field(
        None,
        whole(-(2**63), 2**64 - 1),
        "The same seed gives the same tokens; none is a random one.",
    )
    repetition_penalty: float | None = _field(
        None,
        between(1e-3, 1e3),
        "Divides positive logits, and multiplies negative ones, of tokens in the prompt or output.",
        otherwise=1.0,
    )
    presence_penalty: float = _field(
        0.0, between(-1000, 1000), "Is subtracted from the logits of tokens in the output."
    )
    frequency_penalty: float = _field(
        0.0, between(-1000, 1000), "Is subtracted for each time that a token is in the output."
    )
    logit_bias: Mapping[int, float] = _field({}, _biases, "Is added, by token id; `-inf` bans one.")
    bad_words: Sequence[str] = _field(
        (),
        lambda name, value: phrases(name, value, request_limits.WORDS),
        "Bans the token that would complete one, with or without a space before the word.",
    )
    stop: Sequence[str] = _field(
        (),
        lambda name, value: phrases(name, value, request_limits.STOP_STRINGS),
        "Strings that end the sequence. They may spell special tokens.",
    )
    stop_token_ids: Collection[int] = _field((), _token_ids, "More tokens that end the sequence.")
    ignore_eos: bool = _field(False, FLAG, "The model's own end tokens do not end the sequence.")
    skip_special_tokens: bool = _field(True, FLAG, "False spells special tokens out in the text.")
    thinking_token_budget: int | None = _field(
        None,
        whole(-1),
        "Closes a thought after this many tokens; -1 is no limit. If it is given, structured output"
        " binds after the thought.",
    )
    truncate_prompt_tokens: int | None = _field(
        None,
        _kept_tokens,
        "Keeps only the prompt's last so many tokens. -1 keeps those that leave room to answer.",
    )
    logprobs: int | None = _field(
        None, _TOP_LOGPROBS, "Returns each token's log probability, and this many top logprobs."
    )
    prompt_logprobs: int | None = _field(
        None, _TOP_LOGPROBS, "The same for the prompt, which is then computed even if it is cached."
    )
    context_overflow: str | None = _field(
        None, one_of("error", "roll"), "`error` or `roll`; none follows the option of this name."
    )
    structured_outputs: StructuredOutputsParams | None = _field(
        None, _structure, "A JSON schema, regex, choice or grammar that the text must fit."
    )
    lora_name: str = _field(
        "", _phrase_or_none, "The LoRA adapter to use; empty is the base model."
    )
    priority: int = _field(0, whole(-(2**31)), "The lowest leaves the queue first.")
    cache_salt: str = _field(
        "", _phrase, "Only requests with the same salt share cached prefixes.", repr=False
    )

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not FIELDS[name].default:
                object.__setattr__(self, name, checked_field(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            wanted = f"at most max_tokens, which is {self.max_tokens}"
            raise bad_field("min_tokens", self.min_tokens, wanted)


class Declared(NamedTuple):
    annotation: Any
    default: Any
    check: Check
    help: str
    otherwise: Any

    @property
    def kind(self) -> type:
        """Of its value, or of a list's items."""
        kind: type = next(iter(get_args(self.annotation)), self.annotation)
        return kind

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)


FIELDS = {f.name: Declared(f.type, f.default, **f.metadata) for f in fields(SamplingParams)}
# The fields that a model may set, each with its value where the model does not.
MODEL_FIELDS = {name: f.otherwise for name, f in FIELDS.items() if f.otherwise is not MISSING}


def checked_field(name: str, value: Any, shown_as: str | None = None) -> Any:
    """One field's value in its normal form. An error calls the field `shown_as`."""
    with about(shown_as or name):
        is_unset = value is None and FIELDS[name].default is None
        return None if is_unset else FIELDS[name].check(shown_as or name, value)
