"""A JSON schema as an llguidance grammar."""

import json
from typing import Any

from llguidance import LLMatcher

# A space, or one new line and its indent. Given no bound, a model may write blanks for ever.
_WHITESPACE = r" |\n[ \t]{0,32}"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = rf"^(\d{{4}}-(0[13-9]|1|02-[01]|02-2[0-8])|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_FORMATS = (
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
)
_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")


def schema_grammar(schema: dict[str, Any]) -> str:
    text = json.dumps(_adapted(schema))
    return LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _WHITESPACE})


def _adapted(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_adapted(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_NAMES and isinstance(value, dict):
            result[key] = {name: _adapted(each) for name, each in value.items()}
        elif key not in _HOLD_VALUES:
            result[key] = _adapted(value)
    # JSON Schema takes a format that is not known for a remark, and llguidance for an error.
    if isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS:
        del result["format"]
    # llguidance's own dates have a 29 February in every year.
    if schema.get("format") in ("date", "date-time") and isinstance(result.get("allOf", []), list):
        result["allOf"] = [*result.get("allOf", []), {"pattern": _REAL_DAY}]
    return result
