"""The AMX kernels' tests, on a processor that lacks AMX."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.ops.cpu.backend import instruction_sets
from tests.support.processor import needs_bfloat16
from tests.support.programs import shared_library

HERE = Path(__file__).parent


@needs_bfloat16
@pytest.mark.skipif("amx" in instruction_sets(), reason="they run on the processor itself")
def test_the_products_pass_under_a_model_of_the_instructions(tmp_path):
    model = shared_library(HERE / "amx_model.cpp", tmp_path)
    files = [HERE / f"test_{name}.py" for name in ("op_cases", "integer_kernels", "arithmetic")]
    chosen = "amx and (linear or experts or integer_kernels or arithmetic)"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:faulthandler", "-s", "-k", chosen, *files],
        env=os.environ | {"LD_PRELOAD": f"{os.getenv('LD_PRELOAD', '')} {model}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 40
    assert "tile products" in done.stderr
