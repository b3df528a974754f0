"""Chooses the back end that the options ask for."""

import os
from pathlib import Path

import torch

from headrace.errors import InvalidOptionError
from headrace.ops.backend import Backend
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.device import CudaDevice, Gpu, HostDouble
from headrace.ops.quantized import no_quantization
from headrace.options import EngineOptions
from headrace.store.hub import read_json
from headrace.system import resources


def backend_for(options: EngineOptions, folder: Path, gpu: int | None = None) -> Backend:
    """`gpu` is the device's number, if it is not to be the current one."""
    wants_gpu = gpu is not None or torch.cuda.is_available()
    if options.device == "cpu" or (options.device == "auto" and not wants_gpu):
        # Late, so that the GPU path runs from a tree in which nothing was compiled.
        from headrace.ops.cpu.backend import CpuBackend

        cores = max(1, resources.usable_cores() // options.ranks_a_host)
        return CpuBackend(options.num_threads or cores, options.cpu_isa, options.dtype)
    if options.quantization != "none":
        raise no_quantization(options.quantization)
    device = find_gpu(gpu, options.gpu_memory_utilization)
    dtype = _usual_dtype(device, folder) if options.dtype == "auto" else options.dtype
    graphs = not options.enforce_eager
    return CudaBackend(device, getattr(torch, dtype), graphs)


def find_gpu(gpu: int | None = None, utilization: float = 0.9) -> Gpu:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return HostDouble()
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise InvalidOptionError(
            f"device is 'cuda', but this torch ({torch.__version__}) {cause}; install a CUDA build"
            " on a machine with an NVIDIA driver, or pass --device cpu"
        )
    return CudaDevice(torch.cuda.current_device() if gpu is None else gpu, utilization)


def _usual_dtype(device: Gpu, folder: Path) -> str:
    if not isinstance(device, CudaDevice):
        return "float32"  # the interpreter cannot multiply bfloat16
    config = read_json(folder / "config.json")
    stored = config.get("dtype") or config.get("torch_dtype")
    return "float16" if stored == "float16" or device.capability < (8, 0) else "bfloat16"
