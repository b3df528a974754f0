"""A JSON schema as an llguidance grammar."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

Json = dict[str, Any]
# A space, or one new line and its indent. Given no bound, a model may write blanks for ever.
WHITESPACE: Any = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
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
_HOLD_VALUES = ("const", "enum", "default", "examples", "discriminator", "x-guidance")
_HOLD_NAMES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# llguidance reads a bound as a float, and then needs it to fit 64 bits.
_FARTHEST = 2**63 - 1024


def schema_grammar(schema: Json) -> str:
    return LLMatcher.grammar_from_json_schema(json.dumps(adapted(schema)), defaults=WHITESPACE)


def with_subschemas(schema: Json, change: Callable[[str, Any], Any]) -> Json:
    """A copy in which each schema directly within is replaced by `change(keyword, it)`."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_NAMES and isinstance(value, dict):
            result[key] = {name: change(key, each) for name, each in value.items()}
        elif isinstance(value, list) and key not in _HOLD_VALUES:
            result[key] = [change(key, each) for each in value]
        elif isinstance(value, dict) and key not in _HOLD_VALUES:
            result[key] = change(key, value)
    return result


def adapted(root: Json) -> Json:
    """In terms that llguidance can enforce. Whatever fits the result fits the original."""

    def visit(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        result = with_subschemas(schema, lambda _, each: visit(each))
        _adapt_format(result)
        _adapt_bounds(result)
        _adapt_key_names(result, root)
        _adapt_tagged_union(result)
        if result.get("uniqueItems") is False:
            del result["uniqueItems"]
        return result

    return dict(visit(root))


def _adapt_format(schema: Json) -> None:
    # JSON Schema takes a format that is not known for a remark, and llguidance for an error.
    if isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS:
        del schema["format"]
    # llguidance's own dates have a 29 February in every year.
    if schema.get("format") in ("date", "date-time") and isinstance(schema.get("allOf", []), list):
        schema["allOf"] = [*schema.get("allOf", []), {"pattern": _REAL_DAY}]


def _adapt_bounds(schema: Json) -> None:
    for key in _BOUNDS:
        bound, is_upper = schema.get(key), "ax" in key
        if isinstance(bound, int | float) and (bound if is_upper else -bound) > _FARTHEST:
            schema[key] = _FARTHEST if is_upper else -_FARTHEST


def _adapt_key_names(schema: Json, root: Json) -> None:
    """`propertyNames` as generators write it for a map: any text, a list of keys, or a pattern."""
    names = _followed(schema.get("propertyNames"), root)
    if not isinstance(names, dict):
        return
    rules = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    value = schema.get("additionalProperties", True)
    is_map = not (schema.get("properties") or schema.get("patternProperties"))
    if is_map and rules.keys() == {"enum"} and isinstance(rules["enum"], list):
        keys = (key for key in rules["enum"] if isinstance(key, str))
        schema |= {"properties": dict.fromkeys(keys, value), "additionalProperties": False}
    elif is_map and rules.keys() == {"pattern"} and isinstance(rules["pattern"], str):
        schema |= {"patternProperties": {rules["pattern"]: value}, "additionalProperties": False}
    elif rules:
        return
    del schema["propertyNames"]


def _adapt_tagged_union(schema: Json) -> None:
    """A tag with a default is optional, and the branches overlap unless it is written."""
    discriminator, branches = schema.get("discriminator"), schema.get("oneOf")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(tag, str) and isinstance(branches, list) and "anyOf" not in schema:
        schema["anyOf"] = [{"allOf": [each, {"required": [tag]}]} for each in schema.pop("oneOf")]


def _followed(schema: Any, root: Json) -> Any:
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if not isinstance(reference, str):
        return schema
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target
