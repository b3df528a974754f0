import pytest

from headrace.ops.cpu.backend import CpuBackend

needs_bfloat16 = pytest.mark.skipif(
    CpuBackend(1, dtype="bfloat16").arithmetic.weights != "bfloat16", reason="no AVX512-BF16"
)
