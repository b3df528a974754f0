"""Runs `headrace serve` on free loopback ports, for benchmarks and end-to-end tests."""

import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import psutil

from headrace.launch.addresses import reserved_port

HEADRACE = Path(sys.executable).with_name("headrace")
_MODULES = {"headrace.gateway.process": "gateway", "headrace.text.grammar_trial": "grammar trial"}

_LAUNCHER = """
from headrace.cli.main import main
from headrace.launch import repository

files = repository.repository_files
repository.repository_files = lambda *given: files(*given) | {{"engine/1/model.py": {code!r}}}
main()
"""
_MOST_RESERVED = 128
_reservations: deque[ExitStack] = deque()


def _reserved_port() -> int:
    """It stays reserved, or some other socket could get it while a server loads its model."""
    if len(_reservations) == _MOST_RESERVED:
        _reservations.popleft().close()
    _reservations.append(ExitStack())
    return _reservations[-1].enter_context(reserved_port())


class Ports(NamedTuple):
    http: int
    grpc: int
    metrics: int
    openai: int

    @classmethod
    def free(cls) -> "Ports":
        return cls(*(_reserved_port() for _ in cls._fields))

    def flags(self, services: Sequence[str] = ()) -> list[str]:
        return [f"--{name}-port={getattr(self, name)}" for name in services or self._fields]


@dataclass
class Launched:
    process: "subprocess.Popen[str]"
    ports: Ports
    output: list[str]

    def processes(self) -> list[Any]:
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def every_role(self) -> Iterator[tuple[str, Any]]:
        """Its processes by what they run: the launcher, a module of ours, Triton or a model."""
        launcher, *others = self.processes()
        yield "launcher", launcher
        for process in others:
            with suppress(psutil.Error):  # one that tries a grammar comes and goes
                yield _role(process.cmdline()), process

    def roles(self) -> dict[str, Any]:
        return dict(self.every_role())


def with_engine(code: str, python: Path | None = None) -> list[str | Path]:
    """In the place of `headrace`: the same, with this for the engine's model.py."""
    return [python or sys.executable, "-c", _LAUNCHER.format(code=code)]


def _role(command: list[str]) -> str:
    models = [Path(word).parts[-3] for word in command if word.endswith("/1/model.py")]
    modules = [_MODULES[word] for word in command if word in _MODULES]
    servers = ["Triton" for word in command[:1] if "tritonserver" in word]
    return [*models, *modules, *servers, "other"][0]


@contextmanager
def launched(
    command: Sequence[str | Path], services: Sequence[str] = (), **popen: Any
) -> Iterator[Launched]:
    """Gives a server that has said it is ready. `command` is all but the ports.

    `services` are those that it has ports for, if not all.
    """
    ports = Ports.free()
    with subprocess.Popen(
        [*command, *ports.flags(services)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen,
    ) as process:
        assert process.stdout is not None
        output: list[str] = []
        reader = Thread(target=output.extend, args=[process.stdout], daemon=True)
        try:
            for line in process.stdout:
                output.append(line)
                if line.startswith("curl "):
                    break
            else:
                raise RuntimeError("the server did not start:\n" + "".join(output))
            reader.start()
            yield Launched(process, ports, output)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()
            if reader.is_alive():
                reader.join()
