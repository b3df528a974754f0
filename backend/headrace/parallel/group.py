"""The ranks' collectives, on torch.distributed: gloo for the host's tensors, NCCL for a GPU's.

The groups are our own rather than torch's default one, so that a process may hold several models.
"""

import ipaddress
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headrace.errors import EngineError, first_line
from headrace.system.allocator import keep_for_ever

# Its type stubs lack the store, and NCCL's usual constructor.
distributed: Any = torch.distributed
CONNECT = timedelta(seconds=60)
# A rank waits as long as the server is idle. Lifelines end the wait for one that is gone.
_FOR_EVER = timedelta(days=3650)
_LOOK_UP = timedelta(seconds=0.5)
_MOST_ARRAYS = 15


class Group:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        ip: str,
        device: torch.device,
        check: Callable[[float], None],
    ) -> None:
        """It listens on `ip` alone. `check` hears how long a wait has lasted, and may raise."""
        self.rank, self.size, self._check = rank, size, check
        # torch has no public way to name an address, and an interface may have a public one too.
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=ip)], CONNECT
        self._gloo = gloo(distributed.PrefixStore("gloo", store), rank, size, options)
        self._gloo.set_timeout(_FOR_EVER)
        self._nccl = None
        if device.type == "cuda":
            if ipaddress.ip_address(ip).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            # Or torch would end this process on an error, before its requests were told why.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            with torch.cuda.device(device):
                own = distributed.PrefixStore("nccl", store)
                self._nccl = distributed.ProcessGroupNCCL(own, rank, size)
                keep_for_ever(self._nccl)  # ending it waits for every graph that uses it
            self._prove_nccl(device)

    def _prove_nccl(self, device: torch.device) -> None:
        """It connects at its first use, which over a faulty link hangs or sums wrong."""

        def add_up() -> None:
            try:
                with torch.cuda.device(device):
                    self.sum(own := torch.full([1], self.rank + 1.0, device=device))
                    total.set_result(own.item())
            except BaseException as error:
                total.set_exception(error)

        total, right = Future[float](), self.size * (self.size + 1) / 2
        threading.Thread(target=add_up, daemon=True).start()
        if not wait([total], CONNECT.total_seconds()).done:
            problem = f"gave no answer in {CONNECT.total_seconds():.0f} s"
        elif error := total.exception():
            problem = f"failed ({first_line(error)})"
        elif total.result() != right:
            problem = f"gave {total.result():g} for {right:g}"
        else:
            return
        raise EngineError(
            f"NCCL's first sum over the ranks {problem}; try NCCL_P2P_DISABLE=1, and"
            " NCCL_DEBUG=INFO to see why"
        )

    def sum(self, rows: Tensor) -> None:
        """In place. On the host in rank order, so that a row's bits depend on nothing else."""
        if not rows.numel():
            return
        if self._nccl:
            self._nccl.allreduce([rows]).wait()
            return
        total, *others = (part.numpy() for part in self.from_all(rows.contiguous()))
        for other in others:
            total += other
        rows.numpy()[...] = total

    def from_all(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._run("allgather", own, [parts], [own])
        return parts

    def to_rank_0(self, own: Tensor) -> list[Tensor]:
        """Every rank's, on rank 0; nothing on the others."""
        parts = [torch.empty_like(own) for _ in range(self.size * (self.rank == 0))]
        self._run("gather", own, [parts] if parts else [], [own])
        return parts

    def from_rank_0(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self._run("broadcast", tensor, [tensor])
        return tensor

    def send(self, arrays: Sequence[npt.ArrayLike]) -> None:
        """From rank 0 to all: some arrays of whole numbers, as one tensor behind their sizes."""
        flat = [np.asarray(each, np.int64).ravel() for each in arrays]
        sizes = [len(each) for each in flat] + [-1] * (_MOST_ARRAYS - len(flat))
        self.from_rank_0(torch.tensor(sizes))
        self.from_rank_0(torch.from_numpy(np.concatenate(flat)))

    def receive(self) -> list[npt.NDArray[np.int64]]:
        sizes = self.from_rank_0(torch.empty(_MOST_ARRAYS, dtype=torch.int64)).tolist()
        bounds = list(accumulate((size for size in sizes if size >= 0), initial=0))
        flat = self.from_rank_0(torch.empty(bounds[-1], dtype=torch.int64)).numpy()
        return [flat[start:stop] for start, stop in pairwise(bounds)]

    def abort(self) -> None:
        """Gives up on a rank that may never answer. Any thread may call it."""
        keep_for_ever(self._gloo)  # it cannot abort, and ending it would wait for that rank
        if self._nccl:
            # That frees the GPU at once, but returns only when no graph is left.
            threading.Thread(target=self._nccl.abort, daemon=True).start()

    def _run(self, name: str, own: Tensor, *tensors: list[Any]) -> None:
        """The root is rank 0, by default."""
        if self._nccl and own.is_cuda:
            getattr(self._nccl, name)(*tensors).wait()  # it is the stream that waits
            return
        work, started = getattr(self._gloo, name)(*tensors), time.monotonic()
        while True:
            try:
                work.wait(_LOOK_UP)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()  # it has failed, or was done a moment too late
                    return
                self._check(time.monotonic() - started)
