"""All that the back end asks of a GPU apart from arithmetic, and a stand-in for one."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from headrace.errors import ModelError, first_line
from headrace.ops.host import host_cache_room
from headrace.ops.interface import CacheRoom

# For what torch does not count: the context, loaded kernels and graphs.
_UNTRACKED_BYTES = 2**30


class StandIn:
    """The host in the place of a small GPU, for the interpreter. Its calls do not queue."""

    device = torch.device("cpu")
    name = "the host, standing in for a GPU"
    capability = (9, 0)
    multiprocessors = 4

    def current(self) -> AbstractContextManager[Any]:
        """Kernels go to the calling thread's current device."""
        return nullcontext()

    def fill(self, target: Tensor, array: npt.NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(array))

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(array.copy())

    def download(self, tensor: Tensor) -> Callable[[], npt.NDArray[Any]]:
        return tensor.clone().numpy

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Gives a function that repeats the work on the same memory."""
        return work

    def failure(self) -> str | None:
        return None

    def cache_room(self, utilization: float, rehearse: Callable[[], object] | None) -> CacheRoom:
        return host_cache_room()


class Card(StandIn):
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.name, self.multiprocessors = properties.name, properties.multi_processor_count
        self.capability = (properties.major, properties.minor)
        self._recording: tuple[Any, Any] | None = None
        self._held_before = self._held()

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    # Only a copy from or to pinned memory lets the host go on. torch reuses such memory once the
    # copy is done, and not before.

    def fill(self, target: Tensor, array: npt.NDArray[Any]) -> None:
        target.copy_(_pinned(array), non_blocking=True)

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return _pinned(array).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], npt.NDArray[Any]]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        done = torch.cuda.current_stream(self.device).record_event()

        def wait() -> npt.NDArray[Any]:
            done.synchronize()
            return copy.numpy()

        return wait

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        # Graphs run one at a time and leave nothing behind, so all can use the same memory. cuBLAS
        # keeps a workspace in it for the stream, so the two begin and end together.
        if self._recording is None:
            self._recording = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        graph, (pool, stream) = torch.cuda.CUDAGraph(), self._recording
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ModelError(
                f"a CUDA graph could not be recorded ({first_line(error)}); pass --enforce-eager"
            ) from error
        return graph.replay

    def failure(self) -> str | None:
        try:
            torch.cuda.current_stream(self.device).query()
        except RuntimeError as error:  # after an illegal access, every call fails for good
            return f"the GPU has failed, and the engine must be restarted: {first_line(error)}"
        return None

    def cache_room(self, utilization: float, rehearse: Callable[[], object] | None) -> CacheRoom:
        self._held()
        rehearsed = rehearse and rehearse()
        # torch keeps what a step has freed, so this is the step's peak.
        taken = torch.cuda.memory_reserved(self.device) - self._held_before
        free, total = torch.cuda.mem_get_info(self.device)
        del rehearsed
        self._recording = None  # a pool whose graphs are all gone cannot be used again
        self._held()
        share = int(utilization * total) - taken
        return CacheRoom(min(share, free) - _UNTRACKED_BYTES, free - _UNTRACKED_BYTES)

    def _held(self) -> int:
        """Gives back the memory that is not in use, and counts the rest."""
        gc.collect()
        torch.cuda.empty_cache()
        return int(torch.cuda.memory_reserved(self.device))


def _pinned(array: npt.NDArray[Any]) -> Tensor:
    source = torch.from_numpy(array)
    pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch would wake its threads for a large one
    return pinned
