"""What PyPI does not have: programs from conda-forge, installed once, and our own libraries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_PACKAGES = {
    "docker-compose": "docker-compose=5.5.1",
    "helm": "kubernetes-helm=4.2.0",
    "llama-quantize": "llama.cpp=9222=cpu*",
    "prometheus": "prometheus=2.34.0",
}


def program(name):
    """Without micromamba, the one on PATH will do."""
    home = Path(sys.prefix) / "programs" / "-".join(_PACKAGES[name].split("=")[:2])
    path = home / "bin" / name
    if not path.exists() and shutil.which("micromamba"):
        shutil.rmtree(home, ignore_errors=True)
        channel = ["--override-channels", "--channel=conda-forge"]
        create = ["micromamba", "create", "--yes", "--quiet", f"--prefix={home}", *channel]
        subprocess.run([*create, _PACKAGES[name]], check=True)
    found = shutil.which(path) or shutil.which(name)
    return found or pytest.fail(f"this test needs {name}; install it, or micromamba")


def shared_library(source, folder):
    library = folder / f"{source.stem}.so"
    flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-pthread"]
    subprocess.run([os.getenv("CXX", "c++"), *flags, source, "-o", library, "-ldl"], check=True)
    return library
