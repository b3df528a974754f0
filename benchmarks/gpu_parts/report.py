"""Each finding is printed as it comes, and again at the end, to paste into a bug report."""

import platform
from importlib.metadata import version
from pathlib import Path

import torch

from headrace.ops.cuda.device import Gpu

_DRIVER = Path("/proc/driver/nvidia/version")
_findings: list[str] = []


def show(finding: str) -> None:
    _findings.append(finding)
    print(finding, flush=True)


def print_report(device: Gpu, seconds: float) -> None:
    driver = _DRIVER.read_text().splitlines()[0] if _DRIVER.exists() else "no NVIDIA driver"
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    lines = [
        f"{device.name}, sm_{device.capability[0]}{device.capability[1]},"
        f" {device.total_memory / 2**30:.0f} GiB; {' '.join(driver.split())}",
        f"Python {platform.python_version()}, {packages}, CUDA {torch.version.cuda}",
        *_findings,
        f"Done in {seconds:.0f} s",
    ]
    print("\nFor a bug report:\n```", *lines, "```", sep="\n", flush=True)
