"""A conversation's shape, with a numbered marker for each thing that its prompt must hold."""

import re
from dataclasses import replace
from typing import Any

from headrace.text.conversation.messages import (
    Call,
    Conversation,
    Json,
    Message,
    function_of,
    properties_of,
    with_function,
)

# A template that walks a schema may take a parameter of such a name for the keyword, and skip it.
KEYWORDS = frozenset(
    {
        "default",
        "description",
        "enum",
        "items",
        "nullable",
        "properties",
        "required",
        "title",
        "type",
    }
)
_HOLD_VALUES = ("const", "default", "examples")
_MARKER = re.compile(r"q7(\d+)x3")


class Skeleton:
    def __init__(self, conversation: Conversation) -> None:
        # By marker, the request's own name for what it stands for.
        self._places: list[str] = []
        messages = enumerate(conversation.messages)
        self.conversation = replace(
            conversation,
            messages=[self._message(f"messages[{i}]", each) for i, each in messages],
            tools=[self._tool(f"tools[{i}]", each) for i, each in enumerate(conversation.tools)],
            documents=[self._document(each) for each in conversation.documents],
        )

    def missing_from(self, prompt: str) -> list[str]:
        found = set(_MARKER.findall(prompt))
        return [place for number, place in enumerate(self._places) if str(number) not in found]

    def _marker(self, place: str) -> str:
        self._places.append(place)
        return f"q7{len(self._places) - 1}x3"

    def _message(self, place: str, message: Message) -> Message:
        if not message.calls:
            return replace(message, content=message.content and self._marker(place))
        place += ".tool_calls"
        calls = [Call(self._marker(place), {"a": self._marker(place)}, c.id) for c in message.calls]
        # Many templates leave out what was said beside a call, and their models learned it so.
        return replace(message, content=message.content and "Wait.", calls=tuple(calls))

    def _document(self, document: Json) -> Json:
        """Templates print its text, and by design not always its title."""
        keys = ["text"] if "text" in document else document
        return document | {key: self._marker("documents") for key in keys}

    def _tool(self, place: str, tool: Json) -> Json:
        function: Json = function_of(tool) | {"name": self._marker(place)}
        if properties_of(function):
            function["parameters"] = self._schema(place, function["parameters"])
        return with_function(tool, function)

    def _schema(self, place: str, schema: Any) -> Any:
        """A call needs the name of each key at any depth, and each list of choices."""
        if isinstance(schema, list):
            return [self._schema(place, each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        marked: Json = {}
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                marked[key] = dict(self._property(place, *each) for each in value.items())
            elif key == "enum" and isinstance(value, list) and value and isinstance(value[0], str):
                marked[key] = [self._marker(place), *value[1:]]
            else:
                marked[key] = value if key in _HOLD_VALUES else self._schema(place, value)
        return marked

    def _property(self, place: str, name: str, schema: Any) -> tuple[str, Any]:
        schema = self._schema(place, schema)
        if name in KEYWORDS and isinstance(schema, dict):
            return name, schema | {"description": self._marker(place)}
        return self._marker(place), schema
