"""Reads chat messages and tools in OpenAI's form into the form that chat templates expect."""

import json
from collections.abc import Collection
from typing import Any

from headrace import request_limits
from headrace.errors import InvalidRequestError, bad_field, brief
from headrace.sampling_params import checked_text

Json = dict[str, Any]
_MESSAGES = '[{"role": "user", "content": "Hello"}]'
_TOOLS = '[{"type": "function", "function": {"name": "now", "parameters": {}}}]'
_HOW_TO_CALL = (
    "You can call these functions:\n<tools>\n{}\n</tools>\nTo call one, answer with\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{...}}}}\n</tool_call>'
)
# Without it, a small model answers a result with the same call again.
_AFTER_A_RESULT = "Use this to answer in plain words, unless you need another function."


def parse_messages(text: str) -> list[Json]:
    messages = _json("messages", text, _MESSAGES)
    if not isinstance(messages, list) or not messages:
        raise bad_field("messages", messages, f"a list that is not empty, such as {_MESSAGES}")
    request_limits.MESSAGES.check("messages", len(messages))
    return [_message(f"messages[{index}]", each) for index, each in enumerate(messages)]


def parse_tools(text: str) -> list[Json]:
    tools = _json("tools", text or "[]", _TOOLS)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise bad_field("tools", tools, f"a list such as {_TOOLS}")
    request_limits.TOOLS.check("tools", len(tools))
    return tools


def parse_variables(text: str, reserved: Collection[str]) -> Json:
    example = '{"enable_thinking": false}'
    variables = _json("chat_template_kwargs", text or "{}", example)
    if not isinstance(variables, dict):
        raise bad_field("chat_template_kwargs", variables, f"an object such as {example}")
    for name in variables.keys() & reserved:
        raise InvalidRequestError(f"chat_template_kwargs cannot set {brief(name)}; leave it out")
    return variables


def spell_out_tools(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools: puts them, calls and results into the messages' text."""
    plain = []
    for message in messages:
        role, lines = message["role"], [message["content"]]
        if role == "tool":
            role, lines = "user", ["<tool_response>", *lines, "</tool_response>", _AFTER_A_RESULT]
        for call in message.get("tool_calls", ()):
            named = {key: call["function"][key] for key in ("name", "arguments")}
            lines += ["<tool_call>", json.dumps(named, ensure_ascii=False), "</tool_call>"]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(others | {"role": role, "content": "\n".join(filter(None, lines))})
    if tools:
        offer = _HOW_TO_CALL.format("\n".join(json.dumps(t, ensure_ascii=False) for t in tools))
        if plain[0]["role"] == "system":
            offer = plain.pop(0)["content"] + "\n\n" + offer
        plain.insert(0, {"role": "system", "content": offer})
    return plain


def _json(name: str, text: str, example: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise bad_field(name, text, f"JSON such as {example}") from None


def _message(where: str, given: Any) -> Json:
    if not isinstance(given, dict):
        raise bad_field(where, given, "an object with a role and a content")
    # Clients send back every key of an answer, and templates ask only whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    checked_text(f"{where}.role", message.get("role"))
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise bad_field(f"{where}.tool_calls", calls, "a list")
        message["tool_calls"] = [_call(f"{where}.tool_calls[{i}]", c) for i, c in enumerate(calls)]
    content = message.get("content", "" if message["role"] == "assistant" else None)
    if isinstance(content, list):
        content = "\n".join(_part(f"{where}.content[{i}]", part) for i, part in enumerate(content))
    return message | {"content": checked_text(f"{where}.content", content)}


def _part(where: str, part: Any) -> str:
    if not isinstance(part, dict):
        raise bad_field(where, part, 'a part such as {"type": "text", "text": "Hello"}')
    if part.get("type") != "text":
        raise bad_field(f"{where}.type", part.get("type"), "text, since nothing else is supported")
    return checked_text(f"{where}.text", part.get("text"))


def _call(where: str, call: Any) -> Json:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise bad_field(where, call, "an object whose function has a name and arguments")
    checked_text(f"{where}.function.name", function.get("name"))
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _json(f"{where}.function.arguments", arguments, '{"city": "Paris"}')
    return {**call, "function": function | {"arguments": arguments}}
