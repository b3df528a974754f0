"""The GPU back end, on a GPU if there is one and else under the interpreter."""

from importlib import import_module

import torch

from headrace.engine.devices import find_card
from headrace.ops.cuda import plain
from headrace.ops.cuda.backend import CudaBackend

# The interpreter cannot multiply bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * torch.cuda.is_available()
TOLERANCES = {torch.float32: 5e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


class Unchecked:
    """All kernels or all twins, so that the one can never stand in for the other."""

    failures = ()

    def __init__(self, kind):
        self.kind = kind

    def get(self, name, *shape):
        if self.kind == "twin":
            return getattr(plain, name)
        return getattr(import_module(f"headrace.ops.cuda.kernels.{name}"), name)


def cuda_backend(kind="triton", dtype=torch.float32, graphs=False):
    backend = CudaBackend(find_card(), dtype, graphs=graphs)
    backend.kernels = Unchecked(kind)
    return backend
