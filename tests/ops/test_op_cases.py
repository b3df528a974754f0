import pytest

from headrace.ops.cpu.backend import CpuBackend
from tests.support.op_cases import *  # noqa: F403
from tests.support.op_cases import Target


@pytest.fixture
def target(cpu):
    return Target(cpu, 3e-5)


@pytest.fixture
def sampler(cpu):
    return cpu


@pytest.fixture(params=["float32", "float16", "bfloat16", "bfloat16_pairs", "int8", "int4"])
def formatted(request, target, isa):
    if request.param == "bfloat16_pairs":
        target = target._replace(backend=CpuBackend(3, isa, "bfloat16"))
        if not target.backend.multiplies_bfloat16:
            pytest.skip("no AVX512-BF16")
    return target._replace(format=request.param)
