"""The launcher's end of the lifelines to Triton's Python processes."""

import contextlib
import json
import secrets
import socket

from headrace.errors import LaunchError
from headrace.system.lifeline import BEAT_SECONDS, Lifeline
from headrace.triton_models.contracts.tensors import LAUNCHER_VARIABLE, Phase

SILENCE_SECONDS = 7


class Lifelines:
    def __init__(self, memory_prefix: str) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._secret = secrets.token_hex(16)
        invitation = [self._listener.getsockname()[1], self._secret, memory_prefix]
        self.environment = {LAUNCHER_VARIABLE: json.dumps(invitation)}
        # Each with its model's name.
        self._lifelines: list[tuple[str, Lifeline]] = []

    def connect(self) -> None:
        """Once Triton is ready, when every model has knocked."""
        self._listener.setblocking(False)
        with self._listener, contextlib.suppress(BlockingIOError):
            while True:
                self._admit(Lifeline(self._listener.accept()[0]))

    def are_busy(self, phase: Phase) -> bool:
        """Tells every model the phase. Raises LaunchError if one can no longer serve."""
        answers = [self._is_busy(*each, phase) for each in self._lifelines]
        return any(answers)

    def close(self) -> None:
        """A model that sees this ends Triton and all its processes."""
        self._listener.close()
        for _, lifeline in self._lifelines:
            lifeline.close()

    def _admit(self, lifeline: Lifeline) -> None:
        with contextlib.suppress(OSError):
            hello = lifeline.receive(BEAT_SECONDS) or {}
            if hello.get("secret") == self._secret:
                self._lifelines.append((hello["model"], lifeline))
                return
        lifeline.close()

    def _is_busy(self, model: str, lifeline: Lifeline, phase: Phase) -> bool:
        process = f"the process of the model {model!r}"
        try:
            answer = lifeline.ask({"phase": phase}, SILENCE_SECONDS)
        except OSError:
            raise LaunchError(f"{process} has died") from None
        if answer is None:
            raise LaunchError(f"{process} has not answered for {SILENCE_SECONDS} s")
        if answer["failure"]:
            raise ModelFailedError(answer["failure"])
        return bool(answer["is_busy"])


class ModelFailedError(LaunchError):
    """A model says so itself, and is telling its open requests too."""
