import pytest

from headrace.ops.cpu.backend import CpuBackend, instruction_sets


@pytest.fixture(scope="module", params=instruction_sets())
def cpu(request):
    return CpuBackend(3, request.param)
