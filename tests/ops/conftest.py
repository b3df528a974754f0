import pytest

from headrace.ops.cpu.backend import CpuBackend, instruction_sets


@pytest.fixture(scope="module", params=instruction_sets())
def isa(request):
    return request.param


@pytest.fixture(scope="module")
def cpu(isa):
    return CpuBackend(3, isa)
