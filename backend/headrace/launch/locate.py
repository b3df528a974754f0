"""Finds a tritonserver, and works out how to run it with this Python's packages."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import LaunchError
from headrace.system import gpus

_IN_NVIDIA_IMAGE = "/opt/tritonserver/bin/tritonserver"
_PYTHON = sysconfig.get_python_version()


@dataclass(frozen=True)
class TritonCommand:
    arguments: list[str]
    environment: dict[str, str]
    description: str


def find_triton(scratch: Path) -> TritonCommand:
    """An installed tritonserver, else the embedded one, which needs files in `scratch`."""
    if installed := shutil.which("tritonserver") or shutil.which(_IN_NVIDIA_IMAGE):
        return TritonCommand([installed, *_sparing_gpus()], _environment(), installed)
    return embedded_triton(scratch)


def embedded_triton(scratch: Path) -> TritonCommand:
    """The server in NVIDIA's nvidia-pytriton wheel."""
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise LaunchError(
            "no tritonserver was found; put one on PATH, or install Headrace with its"
            " `embedded` extra, which adds nvidia-pytriton"
        )
    import numpy

    if not numpy.__version__.startswith("1."):
        raise LaunchError(
            f"the embedded Triton crashes with numpy {numpy.__version__};"
            " run: pip install 'numpy<2'"
        )
    home = Path(package.origin).parent
    server = home / "tritonserver"
    # The stub must lie beside the back end, and site-packages may be read-only.
    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    stub = server / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    for file in (stub, *(server / "backends" / "python").glob("*.*")):
        (backend / file.name).symlink_to(file)
    # Only libpython: the folder it lies in may hold other libraries that would shadow the system's.
    libraries = scratch / "lib"
    libraries.mkdir()
    libpython = _libpython()
    (libraries / libpython.name).symlink_to(libpython)

    environment = _environment()
    _prepend(environment, "LD_LIBRARY_PATH", libraries, home.parent / "nvidia_pytriton.libs")
    arguments = [str(server / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"]
    arguments += [*_sparing_gpus(), "--allow-gpu-metrics=false"]  # its DCGM is too old
    return TritonCommand(arguments, environment, "embedded Triton")


def _sparing_gpus() -> list[str]:
    """Triton would take a context and a pool on every card, though only the engine uses one."""
    pools = [f"--cuda-memory-pool-byte-size={card}:0" for card in range(gpus.card_count())]
    return (
        [*pools, "--pinned-memory-pool-byte-size=0", "--enable-peer-access=false"] if pools else []
    )


def _libpython() -> Path:
    name = f"libpython{_PYTHON}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix) / "lib"):
        if folder and (Path(folder) / name).is_file():
            return Path(folder) / name
    raise LaunchError(
        f"Triton needs {name}, which this Python lacks; install it (Debian and Ubuntu:"
        f" apt install libpython{_PYTHON}), or use a Python built with --enable-shared"
    )


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    # Triton's stub takes its packages from the first Python on PATH.
    _prepend(environment, "PATH", Path(sys.executable).parent)
    return environment


def _prepend(environment: dict[str, str], name: str, *folders: Path) -> None:
    environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))
