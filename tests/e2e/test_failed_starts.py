"""A start that crashes or hangs in a GPU kernel. The interpreter stands in for the GPU."""

import subprocess

import pytest

from scripts.server import Ports, launched, with_engine
from tests.support.triton import Triton

pytestmark = [pytest.mark.slow, pytest.mark.triton_kernels]
_ENGINE = """
import ctypes, threading
from headrace.ops.cuda.kernels import activate
from headrace.ops.cuda.device import HostDouble
from headrace.triton_models.engine import EngineModel as TritonPythonModel

def faulty(*_):
    {fault}

activate.activate = faulty
"""
_STICKY = "HostDouble.failure = lambda _: 'it has failed'; raise RuntimeError('an illegal access')"
_FLAGS = "--device=cuda", "--max-num-batched-tokens=4", "--max-num-seqs=2", "--kv-cache-tokens=256"


@pytest.mark.parametrize("fault", ["ctypes.string_at(1)", _STICKY], ids=["signal", "error"])
def test_a_crash_is_followed_by_a_start_without_our_kernels(talker, fault):
    with launched([*with_engine(_ENGINE.format(fault=fault)), "serve", talker, *_FLAGS]) as server:
        log, triton = "".join(server.output), Triton(server.ports)
        assert log.count("WARNING: the start crashed while") == 1 and "without our kernels" in log
        assert fault != _STICKY or "kernel activate: RuntimeError: an illegal access" in log
        with triton.client, triton.openai:
            assert len(triton.client.generate("a", max_tokens=5).token_ids) == 5
            assert triton.metric("gpu_kernels_failed") == 1


def test_a_hang_ends_with_its_place(talker):
    command = [*with_engine(_ENGINE.format(fault="threading.Event().wait()")), "serve", talker]
    command += [*_FLAGS, "--start-timeout=40", *Ports.free().flags()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "once more" not in done.stdout
    assert "stood still for 40 s while checking the GPU kernel activate" in done.stderr
