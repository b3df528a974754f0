import pytest

from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.quantized import FORMATS
from tests.support.op_cases import *  # noqa: F403
from tests.support.op_cases import Target


@pytest.fixture
def target(cpu):
    return Target(cpu, 3e-5)


@pytest.fixture
def sampler(cpu):
    return cpu


@pytest.fixture(
    params=[("float32", 3e-5), ("int16", 2e-3), ("int8", 0.08)], ids=lambda each: each[0]
)
def cached(request, isa):
    return Target(CpuBackend(3, isa, kv_cache_dtype=request.param[0]), request.param[1])


@pytest.fixture(
    params=["float32", "float16", "bfloat16", "bfloat16_pairs", "bfloat16_as_int12", *FORMATS]
)
def formatted(request, target, isa):
    if request.param == "bfloat16_pairs":
        target = target._replace(backend=CpuBackend(3, isa, "bfloat16"))
        if target.backend.arithmetic.weights != "bfloat16":
            pytest.skip("no AVX512-BF16")
    if request.param == "bfloat16_as_int12":  # the reference does not round its weights
        target = Target(CpuBackend(3, isa, "float16"), 4e-3)
    if request.param == "int8_rotated":  # nor has it the padding, which the rotation fills
        target = target._replace(tolerance=1e-3)
    return target._replace(format=request.param)
