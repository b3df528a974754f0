"""What a request lets the model call. It reaches the engine as a guide of its own type."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from headrace import request_limits
from headrace.errors import bad_field

GUIDE_TYPE = "tool_calls"


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, Any] | None = None
    # Whether a keyword that cannot be enforced is an error, and not left out.
    strict: bool = False


@dataclass(frozen=True)
class ToolChoice:
    functions: list[Function]
    is_forced: bool = False
    allows_several: bool = True
    # The JSON schema of an answer that is no call. With none, that is free text.
    answer: dict[str, Any] | None = None

    @property
    def starts_free(self) -> bool:
        return not self.is_forced and self.answer is None

    def encode(self) -> str:
        return json.dumps(self, default=vars, ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "ToolChoice":
        try:
            choice = _READER.validate_json(text)
        except ValidationError:
            raise bad_field(
                "tools", text, "functions whose schemas are not nested so deeply"
            ) from None
        request_limits.TOOLS.check("tools", len(choice.functions))
        return choice


_READER = TypeAdapter(ToolChoice)
