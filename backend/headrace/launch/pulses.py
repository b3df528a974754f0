"""The launcher's end of the lifelines to Triton's Python processes."""

import contextlib
import json
import secrets
import socket

from headrace.errors import LaunchError
from headrace.lifeline import BEAT_SECONDS, Lifeline
from headrace.triton_models.contract import LAUNCHER_VARIABLE, Phase

SILENCE_SECONDS = 7


class Pulses:
    def __init__(self, memory_prefix: str) -> None:
        self._door = socket.create_server(("127.0.0.1", 0))
        self._secret = secrets.token_hex(16)
        invitation = [self._door.getsockname()[1], self._secret, memory_prefix]
        self.environment = {LAUNCHER_VARIABLE: json.dumps(invitation)}
        self._lifelines: dict[str, Lifeline] = {}
        self._round = 0

    def connect(self) -> None:
        """Once Triton is ready, when every model has knocked."""
        self._door.setblocking(False)
        with self._door, contextlib.suppress(BlockingIOError):
            while True:
                self._admit(Lifeline(self._door.accept()[0]))

    def are_busy(self, phase: Phase) -> bool:
        """Tells every model the phase. Raises LaunchError if one can no longer serve."""
        self._round += 1
        answers = [self._is_busy(model, phase) for model in self._lifelines]
        return any(answers)

    def close(self) -> None:
        """A model that sees this ends Triton and all its processes."""
        self._door.close()
        for lifeline in self._lifelines.values():
            lifeline.close()

    def _admit(self, lifeline: Lifeline) -> None:
        with contextlib.suppress(OSError):
            hello = lifeline.receive(BEAT_SECONDS) or {}
            if hello.get("secret") == self._secret:
                self._lifelines[hello["model"]] = lifeline
                return
        lifeline.close()

    def _is_busy(self, model: str, phase: Phase) -> bool:
        lifeline = self._lifelines[model]
        try:
            lifeline.send({"phase": phase, "round": self._round})
            # In short waits, so that a pause of the whole machine counts as only one.
            for _ in range(round(SILENCE_SECONDS / BEAT_SECONDS)):
                answer = lifeline.receive(BEAT_SECONDS)
                if answer and answer["round"] == self._round:
                    if answer["failure"]:
                        raise ModelFailedError(answer["failure"])
                    return bool(answer["is_busy"])
        except OSError:
            raise LaunchError(f"the process of the model {model!r} has died") from None
        raise LaunchError(
            f"the process of the model {model!r} has not answered for {SILENCE_SECONDS} s"
        )


class ModelFailedError(LaunchError):
    """A model says so itself, and is telling its open requests too."""
