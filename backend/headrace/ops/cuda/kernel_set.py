"""Hands out a kernel only once it has agreed with torch, on this device and in this shape."""

import logging
from collections.abc import Hashable
from importlib import import_module

import torch

from headrace.errors import first_line
from headrace.ops.cuda import fallback
from headrace.ops.cuda.device import Gpu
from headrace.ops.cuda.trials import Kernel, Trials

_log = logging.getLogger(__name__)
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 5e-2}


class KernelSet:
    """A model asks for all that it needs in the warm-up step at start-up."""

    def __init__(self, device: Gpu, dtype: torch.dtype) -> None:
        self._trials, self._tolerance = Trials(device, dtype), _TOLERANCES[dtype]
        self.chosen: dict[Hashable, Kernel] = {}
        # Why each kernel that failed did so.
        self.failures: dict[str, str] = {}

    def get(self, name: str, *shape: Hashable) -> Kernel:
        """`shape` is what the kernel's trial takes."""
        if (name, shape) not in self.chosen:
            self.chosen[name, shape] = self._choose(name, shape)
        return self.chosen[name, shape]

    def _choose(self, name: str, shape: tuple[Hashable, ...]) -> Kernel:
        in_torch: Kernel = getattr(fallback, name)
        trial = getattr(self._trials, name)
        expected = trial(in_torch, *shape)
        try:
            kernel: Kernel = getattr(import_module(f"headrace.ops.cuda.kernels.{name}"), name)
            for result, right in zip(trial(kernel, *shape), expected, strict=True):
                allowed = self._tolerance * (1 + right.abs()) if right.is_floating_point() else 0
                if not ((result - right).abs() <= allowed).all():
                    raise ArithmeticError("its results are not those of torch")
        except Exception as error:
            # A compiler's error shows the source first, and keeps the reason for its cause.
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            self.failures[name] = f"{type(error).__name__}: {first_line(error)}"
            _log.warning(
                "WARNING: the GPU kernel %s FAILED its check (%s). torch's own operations take its"
                " place%s: the output is right, but MUCH SLOWER. The kernels"
                " need a GPU of sm_80 or later, triton 3.6 or later, a C compiler and Python.h",
                name,
                self.failures[name],
                "" if name == "sample" else ", with no CUDA graphs",
            )
            return in_torch
        return kernel
