"""What a request may ask of the engine."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from headrace import request_limits
from headrace.errors import InvalidRequestError, about, bad_field, first_line

_Check = Callable[[str, Any], Any]


def whole_number(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise bad_field(name, value, f"a whole number from {low} to {high}")
    return int(value)


def _whole(low: int, high: int = 2**31 - 1) -> _Check:
    return lambda name, value: whole_number(name, value, low, high)


def _real(wanted: str, holds: Callable[[Any], bool]) -> _Check:
    def check(name: str, value: Any) -> float:
        # NaN fails every comparison, so `holds` refuses it.
        if isinstance(value, bool) or not isinstance(value, Real) or not holds(value):
            raise bad_field(name, value, wanted)
        return float(value)

    return check


def _between(low: float, high: float) -> _Check:
    return _real(f"a number from {low:g} to {high:g}", lambda value: low <= value <= high)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise bad_field(name, value, "true or false")
    return value


def checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise bad_field(name, value, "text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise bad_field(name, value, "valid UTF-8, with no lone surrogate") from None
    return value


def _phrase(name: str, value: Any) -> str:
    request_limits.PHRASE.check(name, len(checked_text(name, value)), "shorten it")
    return str(value)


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
    return tuple(whole_number(f"an id in {name}", item, 0) for item in value or ())


def checked_bias(name: str, value: Any) -> float:
    holds = _real("a number up to 1e30, or -inf", lambda x: abs(x) <= 1e30 or x == -math.inf)
    return float(holds(name, value))


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping | None):
        raise bad_field(name, value, "a mapping from token ids to numbers")
    request_limits.BIASES.check(name, len(value or ()))
    return {
        whole_number(f"an id in {name}", token, 0): checked_bias(f"{name}[{token}]", bias)
        for token, bias in (value or {}).items()
    }


def _overflow(name: str, value: Any) -> str:
    if value not in ("error", "roll"):
        raise bad_field(name, value, "error or roll")
    return str(value)


def _optional(check: _Check) -> _Check:
    return lambda name, value: None if value is None else check(name, value)


def _definition(name: str, value: Any) -> str:
    request_limits.DEFINITION.check(name, len(checked_text(name, value).encode()), "shorten it")
    return str(value)


def json_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list | tuple)]:
        depth += 1
        level = [
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        ]
    return depth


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


_STRUCTURE_CHECKS: dict[str, _Check] = {
    "json": _optional(_schema),
    "json_object": lambda name, value: value is not None and _flag(name, value),
    "regex": _optional(_definition),
    "choice": _optional(_choices),
    "grammar": _optional(_definition),
}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the answer must have. Set exactly one; see docs/structured-output.md."""

    json: dict[str, Any] | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        for name, check in _STRUCTURE_CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        given = [name for name, value in vars(self).items() if value not in (None, False)]
        if len(given) != 1:
            raise InvalidRequestError(
                f"structured output needs exactly one of {', '.join(_STRUCTURE_CHECKS)},"
                f" and got {' and '.join(given) or 'none'}"
            )


def _structure(name: str, value: Any) -> StructuredOutputsParams:
    if not isinstance(value, StructuredOutputsParams):
        raise bad_field(name, value, "a StructuredOutputsParams")
    return value


_CHECKS: dict[str, _Check] = {
    "n": _whole(1, request_limits.SEQUENCES.most),
    "max_tokens": _optional(_whole(1)),
    "min_tokens": _whole(0),
    "temperature": _optional(_between(0, 1e6)),
    "top_k": _optional(_whole(-1)),
    "top_p": _optional(_real("a number above 0 and at most 1", lambda value: 0 < value <= 1)),
    "min_p": _optional(_between(0, 1)),
    "seed": _optional(_whole(-(2**63), 2**64 - 1)),
    "repetition_penalty": _optional(
        _real("a number from 0.001 to 1000, where 1 is none", lambda value: 1e-3 <= value <= 1e3)
    ),
    "presence_penalty": _between(-1000, 1000),
    "frequency_penalty": _between(-1000, 1000),
    "logit_bias": _biases,
    "bad_words": lambda name, value: phrases(name, value, request_limits.WORDS),
    "stop": lambda name, value: phrases(name, value, request_limits.STOP_STRINGS),
    "stop_token_ids": _token_ids,
    "ignore_eos": _flag,
    "logprobs": _optional(_whole(0, request_limits.TOP_LOGPROBS.most)),
    "prompt_logprobs": _optional(_whole(0, request_limits.TOP_LOGPROBS.most)),
    "context_overflow": _optional(_overflow),
    "structured_outputs": _optional(_structure),
    "priority": _whole(-(2**31)),
    "cache_salt": _phrase,
}


def checked_field(name: str, value: Any, shown_as: str | None = None) -> Any:
    """One field's value in its normal form. An error calls the field `shown_as`."""
    with about(shown_as or name):
        return _CHECKS[name](shown_as or name, value)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. Names are vLLM's; docs/sampling.md has each field's meaning.

    A field left at None comes from the model's `generation_config.json`. With nothing there,
    decoding is greedy and runs until an end-of-sequence token or the length limit.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: Sequence[str] = ()
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # None follows the engine's option of this name.
    context_overflow: str | None = None
    structured_outputs: StructuredOutputsParams | None = None
    priority: int = 0
    cache_salt: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        for name in _CHECKS:
            object.__setattr__(self, name, checked_field(name, getattr(self, name)))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            wanted = f"at most max_tokens, which is {self.max_tokens}"
            raise bad_field("min_tokens", self.min_tokens, wanted)
