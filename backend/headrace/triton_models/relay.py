"""What the engine tells the detokenizer, as one tensor.

Inside an ensemble, Triton lets no tensor bypass the engine, mishandles an error that follows a
token, and never passes a client's cancel on to the engine. So the engine sends everything as
data: the settings for decoding, tokens, errors, and heartbeats. A heartbeat has no content. It
makes Triton issue a detokenizer request, which is the one place where a cancel shows.
"""

import json
from dataclasses import dataclass, field
from typing import Literal

ErrorCode = Literal["INVALID_ARG", "CANCELLED", "UNAVAILABLE", "INTERNAL"]


@dataclass
class Part:
    """One sequence's tokens since its last response."""

    index: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish_reason: str = ""
    stopped_by: int | str | None = None


@dataclass
class Opening:
    """Comes once, with a request's first tokens."""

    prompt_tokens: int
    # The whole prompt if it is to be echoed, else only its end.
    prompt: list[int]
    echo: bool
    stream: bool
    stop: list[str]
    min_tokens: int


@dataclass
class Relay:
    key: str
    opening: Opening | None = None
    parts: list[Part] = field(default_factory=list)
    error: tuple[ErrorCode, str] | None = None
    last: bool = False

    def encode(self) -> bytes:
        return json.dumps(self, default=vars, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, text: str) -> "Relay":
        relay = cls(**(raw := json.loads(text)))
        relay.opening = raw["opening"] and Opening(**raw["opening"])
        relay.parts = [Part(**part) for part in raw["parts"]]
        return relay
