import pytest
import torch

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


@pytest.fixture
def cached(target):
    return target


@pytest.fixture
def formatted(target):
    return target._replace(format=str(target.backend.dtype).removeprefix("torch."))


@pytest.fixture(params=["triton", "fallback"])
def sampler(request):
    return cuda_backend(request.param)
