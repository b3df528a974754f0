"""Keeps one model served: starts Triton, replaces it when it fails, and drains it at the end."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from headrace.errors import LaunchError
from headrace.launch.addresses import Addresses
from headrace.launch.locate import TritonCommand, find_triton
from headrace.launch.preflight import fetch_checked
from headrace.launch.repository import write_repository
from headrace.launch.server import SHARED_MEMORY, Server
from headrace.launch.triton_log import TritonLog
from headrace.options import EngineOptions, ServerOptions

_PROVEN_SECONDS = 300
# Triton's four Python processes start with 1 MiB each, and grow to hold their largest request.
_LEAST_SHARED_MIB, _AMPLE_SHARED_MIB = 16, 256


class Supervisor:
    def __init__(
        self,
        command: TritonCommand,
        addresses: Addresses,
        options: ServerOptions,
        show: Callable[[str], None],
    ) -> None:
        self.addresses = addresses
        self._command, self._options, self._show = command, options, show
        self._server: Server | None = None

    def start(self) -> Server:
        log = TritonLog(self._show, self._options.verbose)
        self._server = Server(self._command, self.addresses, log, self._options.api_key)
        self._server.wait_until_ready()
        return self._server

    def keep_serving(self) -> NoReturn:
        """Raises LaunchError, with the last cause, when restarts do not help."""
        restarts, most = 0, self._options.max_restarts
        while True:
            ready_at = None
            try:
                server = self._server or self.start()
                if restarts:
                    self._show("Ready again")
                ready_at = time.monotonic()
                server.watch()
            except LaunchError as error:
                if ready_at and time.monotonic() - ready_at > _PROVEN_SECONDS:
                    restarts = 0
                self.stop()
                if restarts == most:
                    tried = f" (gave up after restart {most}; see --max-restarts)" * (most > 0)
                    raise LaunchError(f"{error}{tried}") from None
                restarts += 1
                self._show(f"Restarting Triton ({restarts} of {most}), since {error}")

    def drain(self, deadline: float) -> None:
        if self._server:
            self._server.drain(deadline)

    def stop(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None


@contextlib.contextmanager
def supervised(
    engine: EngineOptions, options: ServerOptions, show: Callable[[str], None]
) -> Iterator[Supervisor]:
    """Gives it once Triton is ready. Cheap checks come first, so that mistakes show at once."""
    addresses = Addresses.claim(options)
    _check_shared_memory(show)
    with contextlib.ExitStack() as cleanup:
        with _in_the_temporary_folder():
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="headrace-")))
            command = find_triton(scratch)
        parameters = fetch_checked(engine, show).to_parameters()
        with _in_the_temporary_folder():
            write_repository(scratch / "models", parameters)
        command.arguments.append(f"--model-repository={scratch / 'models'}")
        show(f"Starting {command.description}")
        supervisor = Supervisor(command, addresses, options, show)
        cleanup.callback(supervisor.stop)
        supervisor.start()
        yield supervisor


@contextlib.contextmanager
def _in_the_temporary_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"cannot write to the temporary folder {error.filename or tempfile.tempdir or ''}:"
            f" {error.strerror}; make room there, or name another in TMPDIR"
        ) from None


def _check_shared_memory(show: Callable[[str], None]) -> None:
    free = shutil.disk_usage(SHARED_MEMORY).free >> 20 if SHARED_MEMORY.is_dir() else 0
    has = f"{SHARED_MEMORY} has {free} MiB free"
    remedy = f"give it {_AMPLE_SHARED_MIB} MiB or more (in Docker, with --shm-size)"
    if free < _LEAST_SHARED_MIB:
        raise LaunchError(f"{has}, and Triton needs {_LEAST_SHARED_MIB}; {remedy}")
    if free < _AMPLE_SHARED_MIB:
        show(f"Warning: {has}, so requests of many megabytes may fail; {remedy}")
