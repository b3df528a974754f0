"""Builds the kernels for 64-bit ARM, and runs them under QEMU in Debian's Python for it."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from headrace.ops.cpu.arithmetic import INSTRUCTION_SETS
from headrace.ops.cpu.backend import instruction_sets
from headrace.ops.cpu.native import native
from scripts.generate import ROOT
from tests.ops import native_results

TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64", "cmake", "apt-get")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        not all(map(shutil.which, TOOLS)),
        reason="apt install g++-aarch64-linux-gnu qemu-user cmake",
    ),
]


def run(*command):
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """Unpacked into a folder, with no change to this machine's packages."""
    state, root = tmp_path_factory.mktemp("apt"), tmp_path_factory.mktemp("root")
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State={state}"]
    settings += [f"Dir::State::status={state}/status", f"Dir::Cache={state}"]
    apt = ["apt-get", "-qq", *(f"-o{each}" for each in settings)]
    run(*apt, "update")
    wanted = ["python3-numpy", "libpython3-dev", "libstdc++6"]
    run(*apt, "install", "--download-only", "--no-install-recommends", *wanted)
    for package in state.glob("archives/*.deb"):
        run("dpkg", "--extract", package, root)
    return root


@pytest.fixture(scope="module")
def library(system, tmp_path_factory):
    build = tmp_path_factory.mktemp("build")
    nanobind = re.search(r"nanobind==[\d.]+", (ROOT / "pyproject.toml").read_text())[0]
    run(sys.executable, "-m", "pip", "install", "--quiet", f"--target={build}/pip", nanobind)
    python = build / "python"
    emulated = shlex.join([TOOLS[1], "-L", str(system), f"{system}/usr/bin/python3"])
    python.write_text(f'#!/bin/sh\nexec {emulated} "$@"\n')
    python.chmod(0o755)
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": TOOLS[0],
        "CMAKE_CXX_FLAGS": f"-idirafter {system}/usr/include",
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": python,
        "Python_INCLUDE_DIR": next(system.glob("usr/include/python3.*")),
        "nanobind_DIR": build / "pip/nanobind/cmake",
    }
    run("cmake", "-S", ROOT, "-B", build, *(f"-D{name}={each}" for name, each in settings.items()))
    run("cmake", "--build", build, "--parallel", "2")
    return next(build.glob("_native*.so"))


@pytest.mark.parametrize(
    ("processor", "sets"), [("neoverse-n1", {"neon_dot", "portable"}), ("cortex-a72", {"portable"})]
)
def test_the_kernels_give_what_they_give_here(system, library, processor, sets, tmp_path):
    algebra = ":".join(f"{system}/usr/lib/aarch64-linux-gnu/{each}" for each in ("blas", "lapack"))
    qemu = [TOOLS[1], "-cpu", processor, "-L", system, "-E", f"LD_LIBRARY_PATH={algebra}"]
    script, file = Path(native_results.__file__), tmp_path / "results.npz"
    run(*qemu, system / "usr/bin/python3", "-I", script, library, file)
    theirs = np.load(file)
    assert {name.partition(":")[0] for name in theirs} == sets
    for isa in sets:
        takes_bytes = INSTRUCTION_SETS[isa].multiplies_bytes
        alike = [
            s for s in instruction_sets() if INSTRUCTION_SETS[s].multiplies_bytes == takes_bytes
        ]
        for name, ours in native_results.results_of(native, alike[0] if alike else "portable"):
            # A last bit can move an input to its next code.
            tolerance = (
                0.1
                if name == "int8_rotated" and not alike
                else 2e-3
                if re.search("int|latent", name)
                else 1e-4
            )
            np.testing.assert_allclose(
                theirs[f"{isa}: {name}"], ours, tolerance, tolerance, err_msg=name
            )
