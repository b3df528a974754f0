"""A function's parameters, as a schema that a grammar can hold its arguments to."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from headrace.text.json_schemas import Json, adapted, with_subschemas

_DEFS = "#/$defs/"
_BRANCHING = ("allOf", "anyOf", "oneOf")
_NAMING_KEYS = ("$ref", "anyOf", "oneOf", "properties")
# With any of these, an object may need keys beyond its properties.
_WIDENING = {"$ref", "additionalProperties", "minProperties", "patternProperties", *_BRANCHING}
_NOT_RULES = {
    "$defs",
    "$id",
    "$schema",
    "definitions",
    "default",
    "description",
    "examples",
    "title",
}
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_KINDS |= {dict: "object", type(None): "null"}
_EVERY_KIND = ("string", "number", "boolean", "null", "array", "object")
_MOST_ALTERNATIVES = 1000


class Parameters:
    """Objects are closed: JSON Schema allows any further key, and a model may never stop."""

    def __init__(self, given: Json | None, is_lenient: bool = False) -> None:
        """If it is lenient, a reference that leads nowhere allows anything."""
        self._is_lenient = is_lenient
        self._given = adapted(given or {"properties": {}})
        self._numbers: dict[tuple[str, bool], int] = {}
        self._targets: list[tuple[Any, bool]] = []
        self.root: Json = {"type": "object"} | self._visit(self._given, False, is_root=True)
        self._definitions: list[Any] = []
        # A loop and no recursion, since references may chain far.
        for target, is_part in self._targets:
            self._definitions.append(self._visit(target, is_part))

    def alone(self, schema: Json) -> Json:
        """A part of the root, with the definitions that it needs."""
        needed, waiting = {}, [schema]
        while waiting:
            for number in _references(waiting.pop()):
                if number not in needed:
                    needed[number] = self._definitions[int(number)]
                    waiting.append(needed[number])
        return schema | ({"$defs": needed} if needed else {})

    def alternatives(self, schema: Any) -> list[Json]:
        """Schemas of one type each, with no branching at their top. A value fits one of them."""
        found: list[Json] = []
        waiting = [schema]
        for _ in range(_MOST_ALTERNATIVES):
            if not waiting:
                return found
            each = waiting.pop()
            if each is False:
                continue
            rest = dict(each) if isinstance(each, dict) else {}
            if str(rest.get("$ref")).startswith(_DEFS):
                waiting.append(
                    _merged(self._definitions[int(rest.pop("$ref")[len(_DEFS) :])], rest)
                )
            elif parts := _list(rest.pop("allOf", None)):
                waiting.append(_merged(*parts, rest))
            elif branches := _list(rest.pop("anyOf", None) or rest.pop("oneOf", None)):
                waiting += [b and _merged(rest, b) for b in reversed(branches)]
            else:
                found += _by_kind(rest)
        raise ValueError("it branches too much, or refers to itself without end")

    def kinds(self) -> dict[str, list[str]]:
        """The JSON types of each parameter, but for one with a type that JSON does not have."""
        kinds: dict[str, set[str]] = {}
        try:
            for each in self.alternatives(self.root):
                for key, value in dict(each.get("properties", {})).items():
                    found = (str(way["type"]) for way in self.alternatives(value))
                    kinds.setdefault(key, set()).update(found)
        except (TypeError, ValueError):  # the grammar does without such a schema too
            return {}
        known = set(_KINDS.values())
        return {key: sorted(each) for key, each in kinds.items() if each and each <= known}

    def _visit(self, schema: Any, is_part: bool, is_root: bool = False) -> Any:
        """`is_part` says that other schemas describe the same object too, so it must stay open."""
        if not isinstance(schema, dict):
            return schema
        rules = {key: value for key, value in schema.items() if key not in _NOT_RULES}
        properties = rules.get("properties")
        parts = [each for each in _list(rules.get("allOf")) if isinstance(each, dict)]
        ways = sum(key in each for each in (rules, *parts) for key in _NAMING_KEYS)
        is_shared = is_part or ways > 1 or any("allOf" in each for each in parts)
        rules = with_subschemas(
            rules, lambda key, each: self._visit(each, is_shared and key in _BRANCHING)
        )
        if isinstance(rules.get("$ref"), str):
            rules["$ref"] = self._moved(rules["$ref"], is_shared)
        if isinstance(properties, dict) and (properties or is_root) and not is_part:
            needs_others = any(str(name) not in properties for name in _list(rules.get("required")))
            if not needs_others and not rules.keys() & _WIDENING:
                rules["additionalProperties"] = False
        return rules

    def _moved(self, reference: str, is_part: bool) -> str:
        if (reference, is_part) not in self._numbers:
            start, *steps = unquote(reference).split("/")
            target: Any = self._given if start in ("#", f"{self._given.get('$id')}#") else None
            try:
                for step in steps:
                    key = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                target = None
            self._numbers[reference, is_part] = len(self._targets)
            dead_end = {} if self._is_lenient else {"type": reference}  # for the compiler to name
            self._targets.append((dead_end if target is None else target, is_part))
        return f"{_DEFS}{self._numbers[reference, is_part]}"


def _references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        if isinstance(schema.get("$ref"), str):
            yield schema["$ref"].removeprefix(_DEFS)
        inner: list[Any] = []
        with_subschemas(schema, lambda _, each: inner.append(each))
        for each in inner:
            yield from _references(each)


def _by_kind(schema: Json) -> list[Json]:
    declared = schema.get("type", _EVERY_KIND)
    kinds = [declared] if isinstance(declared, str) else list(_list(declared) or _EVERY_KIND)
    if "const" in schema or isinstance(schema.get("enum"), list):
        values: dict[str, list[Any]] = {}
        for value in [schema["const"]] if "const" in schema else schema["enum"]:
            values.setdefault(_KINDS[type(value)], []).append(value)
        kinds += ["integer"] * ("number" in kinds)
        return [{"type": kind, "enum": each} for kind, each in values.items() if kind in kinds]
    return [schema | {"type": kind} for kind in kinds]


def _merged(*schemas: Any) -> Json:
    merged: Json = {}
    for schema in (each for each in schemas if isinstance(each, dict)):
        both = {}
        if all(isinstance(each.get("properties"), dict) for each in (merged, schema)):
            both["properties"] = merged["properties"] | schema["properties"]
        if required := _list(merged.get("required")) + _list(schema.get("required")):
            both["required"] = required
        merged = merged | schema | both
    return merged


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]
