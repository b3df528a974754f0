"""What a chat request's tools and tool_choice let the model do."""

from typing import cast

from headrace.errors import about
from headrace.gateway.bodies import ChatBody, Json
from headrace.gateway.errors import ApiError, refusal
from headrace.gateway.output_formats import OutputFormat
from headrace.sampling_params import StructuredOutputsParams
from headrace.text.calls.choice import Function, ToolChoice

_CHOICES = 'none, auto, required or {"type": "function", "function": {"name": "…"}}'


def tool_choice_of(body: ChatBody, for_text: OutputFormat | None) -> ToolChoice | None:
    """None if it may call nothing. `for_text` is the form of an answer that is not a call."""
    given, choice = [tool.function for tool in body.tools], body.tool_choice
    functions = [Function(each.name, each.parameters, bool(each.strict)) for each in given]
    names = [function.name for function in functions]
    if len(set(names)) < len(names):
        raise refusal("tools", names, "functions with different names")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if choice == "auto":
        answer = None if for_text is None else _as_schema(for_text)
        return ToolChoice(functions, False, body.parallel_tool_calls, answer)
    if choice == "required":
        if not functions:
            raise refusal("tool_choice", choice, "left out, since there are no tools")
        return ToolChoice(functions, True, body.parallel_tool_calls)
    named = choice.get("function") if isinstance(choice, dict) else None
    if not isinstance(named, dict):
        raise refusal("tool_choice", choice, _CHOICES)
    if named.get("name") not in names:
        wanted = "one of the functions in tools"
        raise refusal("tool_choice.function.name", named.get("name"), wanted)
    return ToolChoice([functions[names.index(named["name"])]], True, False)


def _as_schema(guide: OutputFormat) -> Json:
    if guide.kind not in ("json", "json_object"):
        message = f"{guide.field} would rule out every call; send it with tool_choice none"
        raise ApiError(message, guide.field)
    with about(guide.field):
        given = {"type": "object"} if guide.kind == "json_object" else guide.value
        return cast(Json, StructuredOutputsParams(json=given).json)
