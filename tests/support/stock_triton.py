"""A tritonserver started as its users start theirs, with no help from `headrace serve`."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil

from headrace.launch.locate import embedded_triton
from scripts.server import Ports
from tests.support.triton import Triton, wait_for

_SERVICES = ["http", "grpc", "metrics"]


@contextmanager
def stock_triton(repository, scratch, *flags):
    """Gives a Triton that is ready, and its process."""
    command, ports, log = embedded_triton(scratch), Ports.free(), scratch / "log"
    memory = f"test_{uuid4().hex}_"
    arguments = [*command.arguments, f"--model-repository={repository}", *ports.flags(_SERVICES)]
    arguments += [f"--{service}-address=127.0.0.1" for service in _SERVICES]
    arguments += [f"--backend-config=python,shm-region-prefix-name={memory}", *flags]
    with log.open("w") as output:
        server = psutil.Popen(
            arguments, env=command.environment, stdout=output, stderr=subprocess.STDOUT, cwd="/"
        )
    try:
        wait_for(lambda: "Started Metrics" in log.read_text() or server.poll() is not None, 180)
        assert server.poll() is None, log.read_text()
        yield Triton(ports), server
    finally:
        # Not SIGTERM: Triton would wait for the models that a test has killed.
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()
        for prefix in (memory, f"headrace_{server.pid}_"):
            for region in Path("/dev/shm").glob(prefix + "*"):
                region.unlink()


def model_process(ancestor, model):
    for each in ancestor.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # one that a test has just killed
            if any(word.endswith(f"/{model}/1/model.py") for word in each.cmdline()):
                return each
    raise LookupError(f"no process runs {model}")
