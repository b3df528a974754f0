"""Checks of single values, for options and request fields alike. A refusal says what is wanted."""

import json
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, Json, JsonValue, TypeAdapter, ValidationError

from headrace.errors import bad_field

# From a field's name and its value to the value in its normal form.
Check = Callable[[str, Any], Any]


class Rule:
    def __init__(self, kind: Any, wanted: str, **bounds: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(Annotated[kind, Field(**bounds)])
        self._wanted = wanted

    def __call__(self, name: str, value: Any, from_text: bool = False) -> Any:
        plain = value.item() if getattr(value, "ndim", None) == 0 else value  # numpy's and torch's
        try:
            return self._adapter.validate_python(plain, strict=not from_text)
        except ValidationError:
            raise bad_field(name, value, self._wanted) from None


FLAG = Rule(bool, "true or false")
SHARE = Rule(float, "a number above 0 and at most 1", gt=0, le=1)
_Object = dict[str, JsonValue]
# It gives the object's text.
JSON_OBJECT = Rule(
    Annotated[Json[_Object] | _Object, AfterValidator(lambda each: json.dumps(each))],
    "a JSON object",
)


@cache
def whole(low: int, high: int = 2**31 - 1) -> Rule:
    return Rule(int, f"a whole number from {low} to {high}", ge=low, le=high)


def whole_number(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    return int(whole(low, high)(name, value))


def between(low: float, high: float) -> Rule:
    return Rule(float, f"a number from {low:g} to {high:g}", ge=low, le=high)


def one_of(*choices: str) -> Rule:
    return Rule(Literal[choices], "one of " + ", ".join(choices))


def checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise bad_field(name, value, "text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise bad_field(name, value, "valid UTF-8, with no lone surrogate") from None
    return value


def json_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list | tuple)]:
        depth += 1
        level = [
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        ]
    return depth
