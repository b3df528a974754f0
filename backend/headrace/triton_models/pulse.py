"""A model's end of its lifeline to `headrace serve`. In any other Triton it does nothing."""

import json
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headrace.lifeline import Lifeline
from headrace.triton_models.contract import LAUNCHER_VARIABLE, Phase


class Pulse(NamedTuple):
    # Whether it still owes a request an answer.
    is_busy: bool = False
    failure: str | None = None


def answer_launcher(model: str, pulse: Callable[[Phase], Pulse] = lambda _: Pulse()) -> None:
    """Call it first of all. The launcher asks nothing until every model has loaded."""
    if launcher := os.environ.pop(LAUNCHER_VARIABLE, None):
        port, secret, memory_prefix = json.loads(launcher)
        lifeline = Lifeline(socket.create_connection(("127.0.0.1", port)))
        lifeline.send({"secret": secret, "model": model})
        arguments = (lifeline, pulse, memory_prefix)
        threading.Thread(target=_answer, args=arguments, name="headrace-pulse", daemon=True).start()


def _answer(lifeline: Lifeline, pulse: Callable[[Phase], Pulse], memory_prefix: str) -> None:
    with suppress(OSError):
        while message := lifeline.receive(None):
            lifeline.send(message | pulse(message["phase"])._asdict())
    # The launcher was killed, so we clear up. It gave Triton a process group of its own.
    for region in Path("/dev/shm").glob(memory_prefix + "*"):
        region.unlink(missing_ok=True)
    os.killpg(0, signal.SIGKILL)
