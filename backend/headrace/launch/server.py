"""A tritonserver process that serves one model, and leaves nothing behind."""

import contextlib
import ctypes
import http.client
import os
import secrets
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace.errors import LaunchError
from headrace.launch.addresses import Addresses
from headrace.launch.locate import TritonCommand, find_triton
from headrace.launch.preflight import fetch_checked
from headrace.launch.repository import ENSEMBLE, write_repository
from headrace.launch.triton_log import TritonLog
from headrace.options import EngineOptions, ServerOptions

_POLL_SECONDS = 0.1
_STOP_SECONDS = 2
_PR_SET_PDEATHSIG = 1
# All of Triton's API but `health`, which probes must reach without a key.
_GUARDED = "metadata,inference,shared-memory,model-config,model-repository,statistics,trace,logging"


class Server:
    def __init__(self, command: TritonCommand, addresses: Addresses, log: TritonLog) -> None:
        self.addresses = addresses
        self._log = log
        self._memory_prefix = f"headrace_{secrets.token_hex(8)}_"
        arguments = [
            *command.arguments,
            *addresses.triton_arguments(),
            f"--backend-config=python,shm-region-prefix-name={self._memory_prefix}",
            # The configurations are complete, and completing them would start each model twice.
            "--disable-auto-complete-config",
            f"--exit-timeout-secs={_STOP_SECONDS}",
        ]
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            arguments,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Its own group, so that Ctrl-C reaches only us, and we can end all of it.
            start_new_session=True,
            # If we are killed outright, Triton still stops.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        while not self._is_ready():
            if self._process.poll() is not None:
                raise self._failure("Triton could not start")
            time.sleep(_POLL_SECONDS)
        self._log.starting = False

    def wait(self) -> None:
        """Returns only if Triton was told to stop by someone else."""
        if code := self._process.wait():
            raise self._failure(f"Triton stopped with status {code}")

    def stop(self) -> None:
        try:
            if not self._log.starting:
                self._process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_STOP_SECONDS)
        finally:  # also after a second Ctrl-C
            self._kill_group()
            for region in Path("/dev/shm").glob(self._memory_prefix + "*"):
                region.unlink(missing_ok=True)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # The log ends when the last process of the group is gone.
        self._reader.join(_STOP_SECONDS)

    def _failure(self, what_happened: str) -> LaunchError:
        self._kill_group()
        return LaunchError(self._log.cause(what_happened))

    def _is_ready(self) -> bool:
        connection = http.client.HTTPConnection(self.addresses.local("http"), timeout=2)
        try:
            connection.request("GET", f"/v2/models/{ENSEMBLE}/ready")
            ready = connection.getresponse().status == 200
            # The metrics port opens last.
            metrics = http.client.HTTPConnection(self.addresses.local("metrics"), timeout=2)
            with contextlib.closing(metrics):
                metrics.connect()
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
        return ready

    def _read_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # If our own output is gone, Triton's must still be drained, or it would block.
                with contextlib.suppress(OSError):
                    self._log.read(line.rstrip("\n"))


def _guards(api_key: str | None) -> list[str]:
    flags = ("--http-restricted-api", "--grpc-restricted-protocol")
    return [f"{flag}={_GUARDED}:authorization=Bearer {api_key}" for flag in flags if api_key]


@contextlib.contextmanager
def serving(
    engine: EngineOptions, options: ServerOptions, show: Callable[[str], None]
) -> Iterator[Server]:
    """Gives a server that is ready. Cheap checks come first, so that mistakes show at once."""
    addresses = Addresses.claim(options)
    with tempfile.TemporaryDirectory(prefix="headrace-") as name:
        scratch = Path(name)
        command = find_triton(scratch)
        parameters = fetch_checked(engine, show).to_parameters()
        write_repository(scratch / "models", parameters)
        command.arguments.append(f"--model-repository={scratch / 'models'}")
        command.arguments.extend(_guards(options.api_key))
        show(f"Starting {command.description}")
        server = Server(command, addresses, TritonLog(show, options.verbose))
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.stop()
