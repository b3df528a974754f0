"""A JSON schema as an llguidance grammar."""

import json
from typing import Any

from llguidance import LLMatcher

# A space, or one new line and its indent. Given no bound, a model may write blanks for ever.
_WHITESPACE = r" |\n[ \t]{0,32}"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = rf"^(\d{{4}}-(0[13-9]|1|02-[01]|02-2[0-8])|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")


def schema_grammar(schema: dict[str, Any]) -> str:
    text = json.dumps(_with_real_days(schema))
    return LLMatcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _WHITESPACE})


def _with_real_days(schema: Any) -> Any:
    """llguidance's own dates have a 29 February in every year."""
    if isinstance(schema, list):
        return [_with_real_days(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_NAMES and isinstance(value, dict):
            result[key] = {name: _with_real_days(each) for name, each in value.items()}
        elif key not in _HOLD_VALUES:
            result[key] = _with_real_days(value)
    if schema.get("format") in ("date", "date-time") and isinstance(result.get("allOf", []), list):
        result["allOf"] = [*result.get("allOf", []), {"pattern": _REAL_DAY}]
    return result
