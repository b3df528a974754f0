"""The tools of a request to /v1/responses, as the plain functions that a model knows."""

from typing import Any, Literal, NamedTuple

from pydantic import Field

from headrace import request_limits
from headrace.gateway.bodies import FunctionBody, Json, Lenient, validated
from headrace.gateway.conversation import Calling
from headrace.gateway.errors import refusal

# The one parameter of a custom tool, which takes free text.
TEXT_INPUT = "input"
_CLIENTS_OWN = ("function", "custom")


class _Typed(Lenient):
    type: str


class _Tool(Lenient):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None


class _Namespace(Lenient):
    name: str
    tools: list[Any]


class _Chosen(_Typed):
    name: str = ""
    namespace: str | None = None


class _Allowed(Lenient):
    mode: Literal["auto", "required"]
    tools: list[_Chosen] = Field(fail_fast=True)


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.functions: list[FunctionBody] = []
        # By flat name.
        self.declared: dict[str, ClientTool] = {}

    def add(self, tools: list[Any], where: str, namespace: str | None = None) -> list[Json]:
        """Gives those that it has taken. Hosted ones are left out."""
        taken = []
        for number, given in enumerate(tools):
            kind = validated(_Typed, given, place := f"{where}[{number}]").type
            if kind == "namespace" and namespace is None:
                group = validated(_Namespace, given, place)
                taken.append(given | {"tools": self.add(group.tools, f"{place}.tools", group.name)})
            elif kind in _CLIENTS_OWN:
                tool = validated(_Tool, given, place)
                self._add_function(tool, ClientTool(tool.name, namespace, kind == "custom"), place)
                taken.append(given)
        return taken

    def update(self, tools: list[Any], where: str) -> None:
        """These replace earlier ones of the same names."""
        self.add(tools, where)
        self.functions = [*{function.name: function for function in self.functions}.values()]

    def _add_function(self, tool: _Tool, declared: ClientTool, where: str) -> None:
        request_limits.TOOLS.check("tools", len(self.functions) + 1)
        name = flat_name(declared.name, declared.namespace)
        fields: Json = tool.model_dump(exclude={"format"}) | {"name": name}
        if declared.is_custom:
            text = {"type": "string"}
            if grammar := (tool.format or {}).get("definition"):
                text["description"] = f"It must fit this grammar:\n{grammar}"
            properties = {TEXT_INPUT: text}
            fields["parameters"] = {"type": "object", "properties": properties}
            fields["parameters"]["required"] = [TEXT_INPUT]
        self.functions.append(validated(FunctionBody, fields, where))
        self.declared[name] = declared


def calling_of(choice: Any, allows_several: bool) -> Calling:
    if choice in ("none", "auto", "required"):
        return Calling(choice, allows_several)
    if not isinstance(choice, dict):
        raise refusal("tool_choice", choice, "none, auto, required or an object with a type")
    chosen = validated(_Chosen, choice, "tool_choice")
    if chosen.type in _CLIENTS_OWN:
        name = flat_name(chosen.name, chosen.namespace)
        return Calling("required", False, (("tool_choice.name", name),))
    if chosen.type != "allowed_tools":
        wanted = "function, custom or allowed_tools, since this server hosts no tools"
        raise refusal("tool_choice.type", chosen.type, wanted)
    allowed = validated(_Allowed, choice, "tool_choice")
    names = [
        (f"tool_choice.tools[{number}].name", flat_name(tool.name, tool.namespace))
        for number, tool in enumerate(allowed.tools)
        if tool.type in _CLIENTS_OWN
    ]
    return Calling(allowed.mode, allows_several, tuple(names))
