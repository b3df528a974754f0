"""What a chat request's tools and tool_choice mean for the prompt and for the answer's form."""

import json
from dataclasses import dataclass
from typing import Any

from headrace.gateway.bodies import ChatBody, Function, Json
from headrace.gateway.errors import ApiError, refusal
from headrace.gateway.guides import Guide

_CHOICES = 'none, auto, required or {"type": "function", "function": {"name": "…"}}'
_NO_PARAMETERS: Json = {"properties": {}}
# With any of these, an object may need keys beyond its properties.
_WIDENING = {
    "$ref",
    "additionalProperties",
    "allOf",
    "anyOf",
    "minProperties",
    "oneOf",
    "patternProperties",
}


@dataclass(frozen=True)
class ToolUse:
    # Those that the model may call. With none, its answer is not searched for calls.
    functions: list[Function]
    is_forced: bool
    allows_several: bool

    @classmethod
    def of(cls, body: ChatBody) -> "ToolUse":
        functions, choice = [tool.function for tool in body.tools], body.tool_choice
        names = [function.name for function in functions]
        if len(set(names)) < len(names):
            raise refusal("tools", names, "functions with different names")
        if choice in ("none", "auto"):
            return cls(functions if choice == "auto" else [], False, body.parallel_tool_calls)
        if choice == "required":
            if not functions:
                raise refusal("tool_choice", choice, "left out, since there are no tools")
            return cls(functions, True, body.parallel_tool_calls)
        named = choice.get("function") if isinstance(choice, dict) else None
        if not isinstance(named, dict):
            raise refusal("tool_choice", choice, _CHOICES)
        if named.get("name") not in names:
            wanted = "one of the functions in tools"
            raise refusal("tool_choice.function.name", named.get("name"), wanted)
        return cls([functions[names.index(named["name"])]], True, False)

    def guide(self, for_text: Guide | None) -> Guide | None:
        """`for_text` is the form that the answer must have if it is not a call."""
        if not self.functions or not (self.is_forced or for_text):
            return for_text
        parts = [_arguments(function) for function in self.functions]
        calls = [_call(each.name, _reference(i)) for i, each in enumerate(self.functions)]
        schema: Json = {"anyOf": calls}
        if self.allows_several or not self.is_forced:  # beside an answer, the list marks calls
            most = {} if self.allows_several else {"maxItems": 1}
            schema = {"type": "array", "items": schema, "minItems": 1, **most}
        if for_text and not self.is_forced:
            schema = {"anyOf": [schema, _reference(len(parts))]}
            parts.append(_as_schema(for_text))
        definitions = {str(i): _moved(part, _reference(i)["$ref"]) for i, part in enumerate(parts)}
        for part in parts:
            if isinstance(part, dict) and "x-guidance" in part:  # it counts only at the top
                schema["x-guidance"] = part["x-guidance"]
        return Guide("tools", "json_schema", schema | {"$defs": definitions})


def _arguments(function: Function) -> Json:
    return {"type": "object"} | _closed(function.parameters or _NO_PARAMETERS)


def _closed(schema: Json) -> Json:
    """JSON Schema allows any further key. A function takes none, and a model may never stop."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    inner = {
        name: _closed(each) if isinstance(each, dict) and each.get("properties") else each
        for name, each in properties.items()
    }
    is_open = schema.keys() & _WIDENING or any(str(name) not in properties for name in required)
    return schema | {"properties": inner} | ({} if is_open else {"additionalProperties": False})


def _call(name: str, arguments: Json) -> Json:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _as_schema(guide: Guide) -> Any:
    if guide.kind not in ("json", "json_schema"):
        message = f"{guide.field} would rule out every call; send it with tool_choice none"
        raise ApiError(message, guide.field)
    if guide.kind == "json":
        return {"type": "object"}
    try:
        return json.loads(guide.value) if isinstance(guide.value, str) else guide.value
    except (ValueError, RecursionError):
        raise refusal(guide.field, guide.value, "a JSON schema") from None


def _reference(place: int) -> dict[str, str]:
    return {"$ref": f"#/$defs/{place}"}


def _moved(schema: Any, root: str) -> Any:
    """A schema that lies at `root` inside another, with its own references still working."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(schema.get("$id"), str):
        del moved["$id"]  # it would make the references relative to this part again
    target = schema.get("$ref")
    if isinstance(target, str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = root + target[1:]
    return moved
