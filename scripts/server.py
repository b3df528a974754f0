"""Runs `headrace serve` on free loopback ports, for benchmarks and end-to-end tests."""

import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import psutil

HEADRACE = Path(sys.executable).with_name("headrace")


class Ports(NamedTuple):
    http: int
    grpc: int
    metrics: int
    openai: int

    @classmethod
    def free(cls) -> "Ports":
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
            return cls(*(each.getsockname()[1] for each in sockets))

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
