"""What the gateway tells the steps beside the inputs.

It travels as one request parameter, since an earlier release's repository has no tensor for it.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from headrace.errors import bad_field
from headrace.text.conversation.effort import Effort

HINTS = "headrace_hints"
Query = Literal["limits", "count", "tokens", "token_strs", "text"]


@dataclass(frozen=True)
class AdapterChange:
    name: str
    # None unloads it.
    path: str | None = None
    replaces: bool = False


@dataclass(frozen=True)
class Hints:
    # Whether the text is to come as an AnswerPiece.
    wants_parts: bool = False
    # The characters of the answer that the prompt already ends with.
    begun: int = 0
    thinks: bool | None = None
    effort: Effort | None = None
    add_special_tokens: bool = True
    # Instead of an answer, the text is JSON that tells this of the prompt.
    query: Query | None = None
    # Instead of an answer too.
    adapter_change: AdapterChange | None = None

    def encode(self) -> str | None:
        return None if self == NO_HINTS else _CODEC.dump_json(self, exclude_defaults=True).decode()

    @classmethod
    def decode(cls, given: object) -> "Hints":
        try:
            return NO_HINTS if given is None else _CODEC.validate_json(str(given))
        except ValidationError:
            raise bad_field(HINTS, given, "left out, since it is internal") from None


NO_HINTS = Hints()
_CODEC = TypeAdapter(Hints)
