"""Rank 0's view of the other ranks: it starts or admits them, watches them, and ends them."""

import contextlib
import ipaddress
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace.errors import EngineError, InvalidOptionError, ModelError, brief
from headrace.options import EngineOptions
from headrace.system.lifeline import BEAT_SECONDS, JOIN_SECONDS, SILENCE_SECONDS, Lifeline, greeting

_log = logging.getLogger(__name__)
_USUAL_PORT = 29501
_LEAVING_SECONDS = 1


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise OSError("the other ranks cannot connect to that")
        return socket.create_server((str(address[0]), port), family=family)
    except (OSError, UnicodeError) as error:
        raise InvalidOptionError(
            f"master_addr is {brief(host)} and master_port {port}, where rank 0 cannot listen"
            f" ({error}); give an address of this host and a free port"
        ) from None


class Followers:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        usual_port = _USUAL_PORT if options.nnodes > 1 else 0
        self._listener = listen(options.master_addr, options.master_port or usual_port)
        self.ip, self._port = self._listener.getsockname()[:2]
        self._processes: list[subprocess.Popen[bytes]] = []
        # Of ranks 1 and up.
        self._lifelines: list[Lifeline] = []
        self._ending = threading.Lock()
        self.ended = threading.Event()
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None

    def gather(self, invitation: dict[str, Any], first_gpu: int) -> None:
        """Each rank gets the invitation as it comes, and starts on its weights."""
        options = self._options
        address = f"[{self.ip}]:{self._port}" if ":" in self.ip else f"{self.ip}:{self._port}"
        for number in range(1, options.ranks_a_host):
            self._start(address, first_gpu + number)
        if options.nnodes > 1:
            _log.info(
                "Waiting for %d more host(s). On each, run: torchrun --nproc-per-node %d"
                " -m headrace.rank %s",
                *(options.nnodes - 1, options.ranks_a_host, address),
            )
        deadline = time.monotonic() + JOIN_SECONDS
        self._listener.settimeout(BEAT_SECONDS)
        while (rank := len(self._lifelines) + 1) < options.tensor_parallel_size:
            if codes := [each.returncode for each in self._processes if each.poll() is not None]:
                self.reports()  # it may have said why
                raise EngineError(f"a rank on this host ended with status {codes[0]} as it started")
            if time.monotonic() > deadline:
                raise EngineError(
                    f"only {rank} of {options.tensor_parallel_size} ranks joined at {address} in"
                    f" {JOIN_SECONDS} s; start the others, or lower --nnodes"
                )
            with contextlib.suppress(OSError):
                self._admit(Lifeline(self._listener.accept()[0]), invitation | {"rank": rank})
        self._listener.close()

    def reports(self) -> list[dict[str, Any]]:
        """What each says once it has its weights."""
        return [self._until(rank, "fingerprint", JOIN_SECONDS) for rank in self._ranks()]

    def start_watch(self) -> None:
        for rank, lifeline in zip(self._ranks(), self._lifelines, strict=True):
            with contextlib.suppress(OSError):  # its watcher will say so
                lifeline.send({"go": True})
            threading.Thread(target=self._watch, args=[rank], daemon=True).start()

    def name_of(self, rank: int) -> str:
        return f"rank {rank} (at {self._lifelines[rank - 1].peer_ip})"

    def end(self, failure: str | None = None) -> None:
        """Only the first call counts. It returns once this host's ranks are gone."""
        with self._ending:
            if self.ended.is_set():
                return
            if failure:
                self.failure = f"{failure}; the engine must be restarted"
                _log.error("%s", self.failure)
            self.ended.set()
            self._listener.close()
            for lifeline in self._lifelines:
                with contextlib.suppress(OSError):
                    lifeline.send({"end": failure})
                lifeline.close()
            deadline = time.monotonic() + _LEAVING_SECONDS
            for process in self._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
                process.kill()
                process.wait()
            if failure:
                self.on_failure()

    def _ranks(self) -> range:
        return range(1, len(self._lifelines) + 1)

    def _start(self, address: str, gpu: int) -> None:
        # As torchrun would set them.
        local = {"LOCAL_RANK": str(gpu), "LOCAL_WORLD_SIZE": str(self._options.ranks_a_host)}
        paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path if each)
        self._processes.append(
            subprocess.Popen(
                [sys.executable, "-m", "headrace.rank", address, "--started-by-rank-0"],
                env=os.environ | local | {"PYTHONPATH": paths},
                stdin=subprocess.DEVNULL,
                cwd="/",  # the user's files must not shadow our imports
            )
        )

    def _admit(self, lifeline: Lifeline, invitation: dict[str, Any]) -> None:
        """Whatever else connects, such as a probe, takes no rank."""
        with contextlib.ExitStack() as refusal:
            refusal.callback(lifeline.close)
            if lifeline.receive(2) != greeting():
                lifeline.send({"end": "rank 0 runs another version of Headrace"})
                return
            lifeline.send(invitation)
            self._lifelines.append(lifeline)
            refusal.pop_all()

    def _until(self, rank: int, key: str, silence: float) -> dict[str, Any]:
        """Asks the rank until its answer has that key. Raises if it fails first."""
        lifeline, name = self._lifelines[rank - 1], self.name_of(rank)
        while True:
            try:
                answer = lifeline.receive(BEAT_SECONDS) or lifeline.ask({}, silence)
            except OSError:
                raise EngineError(f"{name} is gone") from None
            if answer is None:
                raise EngineError(f"{name} has been silent for {silence:g} s")
            if "failure" in answer:
                raise ModelError(f"{name} failed: {answer['failure']}")
            if key in answer:
                return answer

    def _watch(self, rank: int) -> None:
        try:
            self._until(rank, "failure", SILENCE_SECONDS)
        except (EngineError, ModelError) as error:
            self.end(str(error))
