import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_parts import checks
from benchmarks.gpu_parts.sizes import FULL
from headrace.engine.startup.backend import find_gpu
from headrace.ops.cuda import fallback
from headrace.ops.cuda.kernel_set import KernelSet
from headrace.ops.cuda.trials import Trials

# What a bare GPU machine lacks. With -S and a path of our own, no installed Headrace is found.
BARE = """
import runpy, sys
sys.path.append({packages!r})
for name in ("headrace.ops.cpu._native", "tritonclient", "grpc", "llguidance", "sentencepiece",
             "psutil", "aiohttp"):
    sys.modules[name] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
PARTS = ["checks", "attention", "stream", "batch", "mixed", "quantized", "prompt", "million"]


@pytest.mark.slow
@pytest.mark.triton_kernels
def test_every_part_runs_at_toy_size_from_a_bare_checkout(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    code = BARE.format(packages=str(Path(pytest.__file__).parents[1]))
    command = [sys.executable, "-S", "-c", code, script, "--toy", *PARTS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = done.stdout.split("```")[1]
    assert report.count(": right") == 3 and "triton 3." in report and "fp8 weights" in report
    figures = re.findall(r": (\S+) .*\(target", report)
    assert len(figures) == 5 and all(float(each) > 0 for each in figures)


@pytest.mark.triton_kernels
def test_the_trials_that_only_a_gpu_gets_run_in_torch(monkeypatch):
    ran, device = set(), find_gpu()

    def in_torch_alone(_, name, *shape):
        assert getattr(Trials(device, FULL.dtype), name)(getattr(fallback, name), *shape)
        ran.add(name)

    monkeypatch.setattr(KernelSet, "get", in_torch_alone)
    checks._kernels_agree(device, FULL)
    assert ran == {name for name in vars(Trials) if not name.startswith("_")}
