"""A double of torch.cuda on the host. A graph really records, and refuses what CUDA would."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # a dispatch mode imports it, and it reads the real torch.cuda
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.ops.cuda.device import CudaDevice

_WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal")


class Graph(TorchDispatchMode):
    """It repeats each op and launch on the same tensors, so a value from the host is baked in."""

    def __init__(self):
        super().__init__()
        self.steps, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(name in str(op) for name in _WAITS):
            raise RuntimeError(f"{op} is not permitted when stream is capturing")
        result = op(*args, **kwargs or {})

        def step():
            again = tree_leaves(op(*args, **kwargs or {}))
            for old, new in zip(tree_leaves(result), again, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(step)
        return result

    def replay(self):
        self.replays += 1
        for step in self.steps:
            step()


class CudaDouble:
    def __init__(self, monkeypatch, capability=(9, 0), gib=80):
        from triton.runtime.jit import KernelInterface

        self.graphs, self.capturing, self.is_broken = [], None, False
        properties = SimpleNamespace(
            name="a double",
            multi_processor_count=4,
            major=capability[0],
            minor=capability[1],
            shared_memory_per_block_optin=227 * 1024,
            total_memory=gib * 2**30,
        )
        event = SimpleNamespace(synchronize=self._forbidden("waiting for an event"))
        stream = SimpleNamespace(record_event=lambda: event, query=self._query)
        for name, value in {
            "get_device_properties": lambda _: properties,
            "device": nullcontext,
            "current_stream": lambda _: stream,
            "set_stream": lambda _: setattr(self, "is_on_capture_stream", False),
            "graph_pool_handle": object,
            "Stream": nullcontext,  # any class, since annotations name it
            "CUDAGraph": Graph,
            "graph": self._capture,
            "empty_cache": self._forbidden("freeing memory"),
            "memory_reserved": lambda _: 0,
            "mem_get_info": lambda _: (properties.total_memory,) * 2,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        empty, launcher = torch.empty, KernelInterface.__getitem__
        pin = self._forbidden("allocating pinned memory")

        def maybe_pinned(*shape, pin_memory=False, **settings):
            if pin_memory:
                pin()
            return empty(*shape, **settings)

        def maybe_recorded(kernel, grid):
            if not self.capturing:
                return launcher(kernel, grid)
            steps = self.capturing.steps
            return lambda *args, **more: steps.append(lambda: launcher(kernel, grid)(*args, **more))

        monkeypatch.setattr(torch, "empty", maybe_pinned)
        monkeypatch.setattr(KernelInterface, "__getitem__", maybe_recorded)
        self.device = CudaDevice(0)
        self.device.torch_device = torch.device("cpu")

    def _forbidden(self, what):
        def call():
            if self.capturing:
                raise RuntimeError(f"{what} is not permitted when stream is capturing")

        return call

    def _query(self):
        self._forbidden("asking a stream")()
        if self.is_broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        self.capturing, self.is_on_capture_stream = graph, True
        try:
            with graph:
                yield
        except RuntimeError as error:
            raise RuntimeError("operation failed due to a previous error during capture") from error
        finally:
            self.capturing = None
        self.is_on_capture_stream = False
        self.graphs.append(graph)
