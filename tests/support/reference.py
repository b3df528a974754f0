"""What every back end's ops are compared with: the GPU path's torch fallback, on the host."""

from importlib import import_module

import numpy as np
import torch

from headrace.ops.cuda import fallback
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.device import HostDouble
from headrace.ops.grouped import Grouped
from headrace.ops.quantized import INT4, INT8_ROTATED, Quantized


class Unchecked:
    """All kernels or all fallbacks, so that the one can never stand in for the other."""

    def __init__(self, kind, dtype=torch.float32):
        self.kind, self.dtype, self.failures = kind, dtype, {}

    def get(self, name, *shape, label=None):
        if self.kind == "fallback":
            return getattr(fallback, name)
        return getattr(import_module(f"headrace.ops.cuda.kernels.{name}"), name)


def hadamard(x):
    """Of each 64 numbers of a row, which is padded to whole groups."""
    rows, x = len(x), torch.nn.functional.pad(x, (0, -x.shape[1] % 64)) / 8
    for distance in (1, 2, 4, 8, 16, 32):
        low, high = x.reshape(-1, 2, distance).unbind(1)
        x = torch.stack([low + high, low - high], 1)
    return x.view(rows, -1)


def dequantized(weight):
    codes = weight.codes.float() - 128 * (weight.format is INT8_ROTATED)
    if weight.format is INT4:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(1) - 8
    scales = weight.scales.float().repeat_interleave(weight.format.group, 1)
    plain = hadamard(codes * scales) if weight.format is INT8_ROTATED else codes * scales
    return plain[:, : weight.inputs]


class ReferenceBackend(CudaBackend):
    def __init__(self):
        super().__init__(HostDouble(), torch.float32, graphs=False)
        self.kernels = Unchecked("fallback")

    def pack_parts(self, parts, bias):
        return self.pack_matrix(torch.cat([_in_floats(part).float() for part in parts]), bias)

    def pack_experts(self, weights, biases=None):
        return super().pack_experts(map(_in_floats, weights), biases)


def _in_floats(weight):
    if isinstance(weight, Grouped):
        return torch.from_numpy(weight.floats(np.arange(weight.outputs)))
    return dequantized(weight) if isinstance(weight, Quantized) else weight
