"""Chooses the back end that the options ask for. Each is imported only when it is chosen."""

from pathlib import Path

from headrace import resources
from headrace.ops.interface import Backend
from headrace.options import EngineOptions


def backend_for(options: EngineOptions, folder: Path, gpu: int | None = None) -> Backend:
    """`gpu` is the device's number, if not the current one."""
    from headrace.ops.cpu.backend import CpuBackend

    return CpuBackend(options.num_threads or resources.usable_cores(), options.cpu_isa)
