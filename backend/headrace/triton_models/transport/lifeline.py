"""A model's end of its lifeline to `headrace serve`. In any other Triton it does nothing."""

import json
import os
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from headrace.system.lifeline import Lifeline
from headrace.triton_models.contracts.tensors import LAUNCHER_VARIABLE, Phase


class ModelStatus(NamedTuple):
    # Whether it still owes a request an answer.
    is_busy: bool = False
    failure: str | None = None


def answer_launcher(
    model: str, status: Callable[[Phase], ModelStatus] = lambda _: ModelStatus()
) -> None:
    """Call it first of all. The launcher asks nothing until every model has loaded."""
    if launcher := os.environ.pop(LAUNCHER_VARIABLE, None):
        port, secret, memory_prefix = json.loads(launcher)
        lifeline = Lifeline(socket.create_connection(("127.0.0.1", port)))
        lifeline.send({"secret": secret, "model": model})
        arguments = (lifeline, status, memory_prefix)
        threading.Thread(
            target=_answer, args=arguments, name="headrace-status", daemon=True
        ).start()


def _answer(lifeline: Lifeline, status: Callable[[Phase], ModelStatus], memory_prefix: str) -> None:
    lifeline.answer(lambda question: status(question["phase"])._asdict())
    # The launcher was killed, so we clear up. It gave Triton a process group of its own.
    for region in Path("/dev/shm").glob(memory_prefix + "*"):
        region.unlink(missing_ok=True)
    os.killpg(0, signal.SIGKILL)
