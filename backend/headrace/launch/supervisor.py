"""Starts Triton and the gateway, replaces one that fails, and drains both at the end."""

import contextlib
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from headrace.errors import LaunchError
from headrace.launch.addresses import Addresses, is_public, reserved_port
from headrace.launch.gateway_process import GatewayProcesses
from headrace.launch.guards import Guards
from headrace.launch.locate import find_triton
from headrace.launch.members import Member, fetch_members
from headrace.launch.server import Server
from headrace.launch.triton_log import TritonLog
from headrace.options import Listed, ServerOptions
from headrace.system import gpus, resources
from headrace.system.lifeline import BEAT_SECONDS
from headrace.system.load_board import SHARED_MEMORY

_PROVEN_SECONDS = 300
# Triton's four Python processes start with 1 MiB each, and grow to hold their largest request.
_LEAST_SHARED_MIB, _AMPLE_SHARED_MIB = 16, 256


class Supervisor:
    def __init__(
        self, addresses: Addresses, options: ServerOptions, show: Callable[[str], None]
    ) -> None:
        self.addresses = addresses
        self.guards = Guards(options.api_key, is_public(addresses.gateway[0]))
        self.memory_prefix = f"headrace_{secrets.token_hex(8)}_"
        # Once they have been fetched.
        self.members: list[Member] = []
        self._options, self._show = options, show
        self._server: Server | None = None
        self._gateway: GatewayProcesses | None = None
        self._cleanup = contextlib.ExitStack()

    @property
    def usual_processes(self) -> int:
        """For each step of a response's way. A CPU's engine is too slow to keep a second busy."""
        has_gpu = any(each.options.device != "cpu" for each in self.members) and gpus.card_count()
        return min(max(resources.usable_cores() // 4, 1), 4) if has_gpu else 1

    def start(self) -> Server:
        log = self._new_log()
        try:
            return self._start(log)
        except LaunchError as error:
            if not log.may_blame_kernels:
                raise
            self._show(
                f"WARNING: the start crashed while {log.stage}: {error}. It is tried once more"
                " without our GPU kernels: the output is right, but SLOWER"
            )
        self._stop_triton()
        for member in self.members:
            member.options = member.options.changed(gpu_kernels=False)
        return self._start(self._new_log())

    def _new_log(self) -> TritonLog:
        several = self.members if self.members[1:] else []
        names = {model: each.name for each in several for model in each.triton_models}
        return TritonLog(self._show, self._options.verbose, names)

    def _start(self, log: TritonLog) -> Server:
        """Each start writes its files anew, since the temporary folder may have been cleaned."""
        detokenizers = self._options.detokenizer_count or self.usual_processes
        with _in_the_temporary_folder():
            scratch = self._cleanup.enter_context(_scratch())
            command = find_triton(scratch)
            for member in self.members:
                member.write(scratch / "models", detokenizers)
        command.arguments.append(f"--model-repository={scratch / 'models'}")
        if not self._gateway:
            self._show(f"Starting {command.description}")
        called = [member.triton_models[0] for member in self.members]
        self._server = Server(command, self.addresses, log, self.guards, self.memory_prefix, called)
        self._cleanup.callback(self._server.stop)
        self._server.wait_until_ready(self._options.start_timeout)
        return self._server

    def start_gateway(self, gateway: GatewayProcesses) -> None:
        self._gateway = gateway
        gateway.start()

    def keep_serving(self, until: Callable[[], bool] = lambda: False) -> None:
        """Raises LaunchError, with the last cause, when restarts do not help."""
        assert self._gateway is not None
        restarts, most, gateway = 0, self._options.max_restarts, self._gateway
        while True:
            ready_at, failed = None, "Triton"
            try:
                server = self._server or self.start()
                if restarts:
                    self._show("Ready again")
                ready_at = time.monotonic()
                while not (cause := gateway.failure()):
                    if until():
                        return
                    server.check()
                    time.sleep(BEAT_SECONDS)
                failed = "the gateway"
            except LaunchError as error:
                cause = str(error)
                self._stop_triton()
            if ready_at and time.monotonic() - ready_at > _PROVEN_SECONDS:
                restarts = 0
            if restarts == most:
                tried = f" (gave up after restart {most}; see --max-restarts)" * (most > 0)
                raise LaunchError(f"{cause}{tried}")
            restarts += 1
            self._show(f"Restarting {failed} ({restarts} of {most}), since {cause}")
            if gateway.failure():
                gateway.start()

    def drain(self, deadline: float) -> None:
        if self._gateway:
            self._gateway.drain(deadline=0)
        if self._server:
            self._server.drain(deadline)
        if self._gateway:  # its clients may read more slowly than the engine wrote
            self._gateway.drain(deadline)

    def stop(self) -> None:
        try:
            if self._gateway:
                self._gateway.stop()
        finally:
            self._stop_triton()

    def _stop_triton(self) -> None:
        self._server = None
        self._cleanup.close()


@contextlib.contextmanager
def supervised(
    models: Sequence[Listed], options: ServerOptions, show: Callable[[str], None]
) -> Iterator[Supervisor]:
    """Gives it once Triton is ready. Cheap checks come first, so that mistakes show at once."""
    resources.allow_many_open_files()
    with reserved_port() as port:
        supervisor = Supervisor(Addresses.claim(options, port), options, show)
        _check_shared_memory(show)
        with _in_the_temporary_folder(), _scratch() as scratch:
            find_triton(scratch)
        supervisor.members = fetch_members(models, show)
        try:
            supervisor.start()
            yield supervisor
        finally:
            supervisor.stop()


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    Path(tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        yield Path(folder)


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
