"""Learns a chat template's own switches for thinking, and sets them for a request's effort."""

from dataclasses import dataclass
from typing import Literal, get_args

from headrace.text.conversation.messages import Conversation, Json, Message
from headrace.text.conversation.rendering import Renderer

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_SWITCHES, _LEVEL = ("enable_thinking", "thinking"), "reasoning_effort"


@dataclass(frozen=True)
class ThinkingSwitches:
    # The variables that turn thinking on and off.
    switches: list[str]
    # What the template takes for `reasoning_effort`.
    levels: list[Effort]

    @classmethod
    def of(cls, renderer: Renderer) -> "ThinkingSwitches":
        def prompt(name: str, value: object) -> str | None:
            try:
                return renderer.render(Conversation([Message("user", "Hello")], [], {name: value}))
            except Exception:  # a template may raise anything
                return None

        switches = [name for name in _SWITCHES if prompt(name, True) != prompt(name, False)]
        levels = [level for level in _EFFORTS if prompt(_LEVEL, level) is not None]
        if "q7effort" in (prompt(_LEVEL, "q7effort") or ""):
            # It prints any word, so it does not tell which ones its model has learned.
            levels = ["low", "medium", "high"]
        return cls(switches, levels)

    def variables(self, given: Json, thinks: bool | None, effort: Effort | None) -> Json:
        """What the request has set itself outranks the other two."""
        thinks = effort != "none" if thinks is None and effort else thinks
        if thinks is not None and given.keys().isdisjoint(_SWITCHES):
            given = dict.fromkeys(self.switches, thinks) | given
        levels = [level for level in self.levels if level != "none" or not thinks]
        if levels and (effort or thinks is False):
            wanted = _EFFORTS.index(effort if thinks and effort else "none")
            nearest = min(levels, key=lambda level: abs(_EFFORTS.index(level) - wanted))
            given = {_LEVEL: nearest} | given
        return given
