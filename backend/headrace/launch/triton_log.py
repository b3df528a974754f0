"""Reads Triton's log: shows our own lines, and remembers what may explain a failure."""

import json
import re
import time
from collections.abc import Callable, Mapping

from headrace.system import request_log
from headrace.system.stages import CHECKING_KERNEL
from headrace.triton_models.contracts.tensors import LOG_PREFIX, STAGE_PREFIX, UNFORESEEN

_ENTRY = re.compile(r"(?P<level>[IWEF])\d{4} \S+ +\d+ \S+\] (?P<message>.*)")
# Triton reports these as errors on every machine without a GPU.
_HARMLESS = re.compile(
    r"CudaDriverHelper|NVML|DCGM|CUDA (device count|memory pool)|pinned (system )?memory"
)
_ALARMING = re.compile(r"error|corrupt|terminate called|invalid pointer", re.IGNORECASE)
_FRESH_SECONDS = 2
# Before its GPU is at work, a start may read a very large file with nothing to say.
_GPU_PATIENCE_SECONDS, _PATIENCE_SECONDS = 300, 1800


class TritonLog:
    def __init__(
        self, show: Callable[[str], None], verbose: bool, served_names: Mapping[str, str]
    ) -> None:
        """`served_names` are by Triton's, for the models whose lines must say whose they are."""
        self._show, self._served_names = show, served_names
        self._verbose = verbose
        # While starting, an error is held back to be the launcher's last word.
        self.starting = True
        self._own_error = ""
        self._other_error, self._other_error_at = "", 0.0
        self.has_begun = False
        # What the models last said that they were doing, and when.
        self.stage, self._stage_at = "loading the models", time.monotonic()
        self._has_run_kernels = self._has_stood_still = False

    @property
    def may_blame_kernels(self) -> bool:
        """For a start that has failed: whether it crashed after our GPU kernels began to run."""
        is_foreseen = bool(self._own_error) and not self._own_error.endswith(UNFORESEEN)
        return self._has_run_kernels and not (is_foreseen or self._has_stood_still)

    def standstill(self, patience: float | None) -> str | None:
        """Says where, if the start has made no progress for so many seconds."""
        usual = _GPU_PATIENCE_SECONDS if self._has_run_kernels else _PATIENCE_SECONDS
        self._has_stood_still = time.monotonic() > self._stage_at + (patience := patience or usual)
        if not self._has_stood_still:
            return None
        remedy = "try --enforce-eager or --no-gpu-kernels, or " * self._has_run_kernels
        return (
            f"the start has stood still for {patience} s while {self.stage};"
            f" {remedy}raise --start-timeout"
        )

    def read(self, line: str) -> None:
        if request_log.LINE.match(line):
            self._show(line)
            return
        if self._verbose:
            self._show(line)
        entry = _ENTRY.match(line)
        message = _unquoted(entry["message"]) if entry else line
        self.has_begun |= entry is not None
        is_error = entry is None or entry["level"] in "EF"
        if entry and message.startswith(STAGE_PREFIX):
            name, stage = self._named(message.removeprefix(STAGE_PREFIX))
            self.stage, self._stage_at = stage + f" for {name}" * bool(name), time.monotonic()
            self._has_run_kernels |= self.stage.startswith(CHECKING_KERNEL)
        elif entry and message.startswith(LOG_PREFIX):
            name, message = self._named(message.removeprefix(LOG_PREFIX))
            message, self._stage_at = f"{name}: " * bool(name) + message, time.monotonic()
            if is_error and self.starting:
                self._own_error = self._own_error or message
            elif not self._verbose:
                self._show(message)
        elif line.startswith("WARNING: the GPU") and not self._verbose:  # from another rank
            self._show(line)
        elif is_error and message.strip() and not _HARMLESS.search(message):
            self._note(message.strip().splitlines()[0], from_triton=entry is not None)

    def cause(self, what_happened: str) -> str:
        if self._own_error:
            return self._own_error
        last = f": {self._other_error}" if self._has_fresh_error() else ""
        return what_happened + last + ("" if self._verbose else " (--verbose shows Triton's log)")

    def _named(self, message: str) -> tuple[str, str]:
        model, _, text = message.partition(": ")
        return self._served_names.get(model, ""), text

    def _note(self, message: str, from_triton: bool) -> None:
        # Lines outside the log's format are mostly tables, unless they are all there is.
        if from_triton or (not self._has_fresh_error() and _ALARMING.search(message)):
            self._other_error, self._other_error_at = message, time.monotonic()

    def _has_fresh_error(self) -> bool:
        """Once it serves, an error that it outlived is not why it ended."""
        is_fresh = self.starting or time.monotonic() < self._other_error_at + _FRESH_SECONDS
        return bool(self._other_error) and is_fresh


def _unquoted(message: str) -> str:
    try:
        return str(json.loads(message))
    except ValueError:
        return message
