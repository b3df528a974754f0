import pytest
import torch

from headrace.ops.quantized import FORMATS
from tests.support.cuda import DTYPES, TOLERANCES, cuda_backend
from tests.support.op_cases import *  # noqa: F403
from tests.support.op_cases import Target

pytestmark = pytest.mark.triton_kernels
# In float32, the fallback is the reference itself.
KINDS = [("triton", torch.float32), *(("fallback", dtype) for dtype in DTYPES[1:])]
KINDS += [pytest.param(("triton", dtype), marks=pytest.mark.slow) for dtype in DTYPES[1:]]


@pytest.fixture(params=KINDS, ids=str)
def target(request):
    kind, dtype = request.param
    return Target(cuda_backend(kind, dtype), TOLERANCES[dtype], not torch.cuda.is_available())


@pytest.fixture(params=["floats", pytest.param("int8", marks=pytest.mark.slow)])
def cached(request, target):
    if request.param == "floats":
        return target
    backend = cuda_backend(target.backend.kernels.kind, target.backend.dtype, int8_cache=True)
    return target._replace(backend=backend, tolerance=max(0.08, 2 * target.tolerance))


@pytest.fixture(
    params=["floats", *(pytest.param(n, marks=[pytest.mark.slow] * (n != "int4")) for n in FORMATS)]
)
def formatted(request, target):
    floats = str(target.backend.dtype).removeprefix("torch.")
    return target._replace(format=floats if request.param == "floats" else request.param)


@pytest.fixture(params=["triton", "fallback"])
def sampler(request):
    return cuda_backend(request.param)
