"""Hands out a kernel only once it has agreed with torch, on this device and in this shape."""

import logging
from collections.abc import Hashable
from importlib import import_module

import torch
from torch import Tensor

from headrace.errors import first_line
from headrace.ops.backend import GRAPHS
from headrace.ops.cuda import fallback
from headrace.ops.cuda.device import Gpu
from headrace.ops.cuda.trials import Kernel, Trials
from headrace.system import stages

_log = logging.getLogger(__name__)
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 8e-3, torch.bfloat16: 5e-2}


class KernelSet:
    """A model asks for all that it needs in the warm-up step at start-up."""

    def __init__(self, device: Gpu, dtype: torch.dtype, enabled: bool = True) -> None:
        self._trials, self._tolerance = Trials(device, dtype), _TOLERANCES[dtype]
        self._device, self.dtype, self._enabled = device, dtype, enabled
        self.chosen: dict[Hashable, Kernel] = {}
        # Why each kernel that failed did so.
        self.failures = {} if enabled else {"all": "gpu_kernels is off"}

    def get(self, name: str, *shape: Hashable, label: str | None = None) -> Kernel:
        """`shape` is what the kernel's trial takes. A failure is known by `label`, or the name."""
        if (name, shape) not in self.chosen:
            self.chosen[name, shape] = self._choose(name, shape, label or name)
        return self.chosen[name, shape]

    def report(self, label: str, reason: str) -> None:
        self.failures[label] = reason
        if label == GRAPHS:
            _log.warning(
                "WARNING: the GPU serves with no CUDA graphs, since %s. The output is right, but"
                " small steps are SLOWER",
                reason,
            )
            return
        _log.warning(
            "WARNING: the GPU kernel %s FAILED its check (%s). torch's own operations take its"
            " place: the output is right, but SLOWER. The kernels need triton 3.6 or later, a C"
            " compiler and Python.h",
            label,
            reason,
        )

    def _is_close(self, result: Tensor, right: Tensor) -> bool:
        if right.is_floating_point():
            return bool(((result - right).abs() <= self._tolerance * (1 + right.abs())).all())
        # A cache's byte may be rounded the other way, and so may its scale.
        return bool(((result.long() - right).abs() <= 2 * (right.dtype == torch.int8)).all())

    def _choose(self, name: str, shape: tuple[Hashable, ...], label: str) -> Kernel:
        in_torch: Kernel = getattr(fallback, name)
        if not self._enabled:
            return in_torch
        stages.note(f"{stages.CHECKING_KERNEL} {label}")
        trial = getattr(self._trials, name)
        try:
            expected = trial(in_torch, *shape)
            kernel: Kernel = getattr(import_module(f"headrace.ops.cuda.kernels.{name}"), name)
            for result, right in zip(trial(kernel, *shape), expected, strict=True):
                if not self._is_close(result, right):
                    raise ArithmeticError("its results are not those of torch")
        except Exception as error:
            if self._device.failure():  # after an illegal access, nothing runs in this process
                raise
            # A compiler's error shows the source first, and keeps the reason for its cause.
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            self.report(label, f"{type(error).__name__}: {first_line(error)}")
            kernel = in_torch
        stages.note("running the model on the GPU")
        return kernel
