"""A CUDA device, and the host as a double for one."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from headrace.errors import GraphError, first_line
from headrace.ops.device import CacheRoom, Device, HostDevice, WarmUp

# For what torch does not count: the context, loaded kernels and graphs.
_UNTRACKED_BYTES = 2**30


class HostDouble(HostDevice):
    """In the place of a small GPU, for the interpreter. Its calls do not queue."""

    name = "the host, standing in for a GPU"
    capability = (9, 0)
    multiprocessors = 4
    # In bytes: what one program may have, and the whole.
    shared_memory, total_memory = 227 * 1024, 80 * 2**30


class CudaDevice(Device):
    def __init__(self, index: int, utilization: float = 0.9) -> None:
        self.torch_device, self._utilization = torch.device("cuda", index), utilization
        properties: Any = torch.cuda.get_device_properties(index)  # its stubs lack a field
        self.name, self.multiprocessors = properties.name, properties.multi_processor_count
        self.capability = (properties.major, properties.minor)
        self.shared_memory = properties.shared_memory_per_block_optin
        self.total_memory = properties.total_memory
        self._recording: tuple[Any, Any] | None = None
        self._held_before = self._held()

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.torch_device)

    # Only a copy from or to pinned memory lets the host go on. torch reuses such memory once the
    # copy is done, and not before.

    def fill(self, target: Tensor, array: npt.NDArray[Any]) -> None:
        target.copy_(_pinned(array), non_blocking=True)

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return _pinned(array).to(self.torch_device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], npt.NDArray[Any]]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        done = torch.cuda.current_stream(self.torch_device).record_event()

        def wait() -> npt.NDArray[Any]:
            done.synchronize()
            return copy.numpy()

        return wait

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        # Graphs run one at a time and leave nothing behind, so all can use the same memory. cuBLAS
        # keeps a workspace in it for the stream, so the two begin and end together.
        if self._recording is None:
            self._recording = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.torch_device)
        graph, (pool, stream) = torch.cuda.CUDAGraph(), self._recording
        usual_stream = torch.cuda.current_stream(self.torch_device)
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
        except RuntimeError as error:
            # Ending a spoilt capture fails too. That hides the cause, and keeps the stream current.
            torch.cuda.set_stream(usual_stream)
            cause = error.__context__ or error
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            raise GraphError(f"one could not be recorded: {first_line(cause)}") from error
        return graph.replay

    def failure(self) -> str | None:
        try:
            torch.cuda.current_stream(self.torch_device).query()
        except RuntimeError as error:  # after an illegal access, every call fails for good
            return f"the GPU has failed, and the engine must be restarted: {first_line(error)}"
        return None

    def cache_room(self, warm_up: WarmUp | None = None) -> CacheRoom:
        self._held()
        warmed_up = warm_up and warm_up()
        # torch keeps what a step has freed, so this is the step's peak.
        taken = torch.cuda.memory_reserved(self.torch_device) - self._held_before
        free, total = torch.cuda.mem_get_info(self.torch_device)
        del warmed_up
        self._recording = None  # a pool whose graphs are all gone cannot be used again
        self._held()
        share = int(self._utilization * total) - taken
        return CacheRoom(min(share, free) - _UNTRACKED_BYTES, free - _UNTRACKED_BYTES)

    def _held(self) -> int:
        """Gives back the memory that is not in use, and counts the rest."""
        gc.collect()
        torch.cuda.empty_cache()
        return int(torch.cuda.memory_reserved(self.torch_device))


Gpu = CudaDevice | HostDouble


def _pinned(array: npt.NDArray[Any]) -> Tensor:
    source = torch.from_numpy(array)
    pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch would wake its threads for a large one
    return pinned
