import pytest
import torch

from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.quantized import FORMATS, INT4, INT8_ROTATED, Quantized
from tests.support.kernels import assert_matches, rows_of, run, seeded
from tests.support.reference import dequantized, hadamard

INTEGERS = {name: each for name, each in FORMATS.items() if not each.dtype.is_floating_point}
pytestmark = pytest.mark.parametrize("to", INTEGERS.values(), ids=INTEGERS)


def product(weight, bias=None):
    return lambda backend, ops, x: ops.linear(x, backend.pack_matrix(weight, bias))


def test_the_largest_codes_overflow_no_sum(cpu, to):
    (_, width), scales = to.shapes(1, 256)[0], torch.ones(to.shapes(4, 256)[1]).bfloat16()
    low, high = torch.iinfo(to.dtype).min, torch.iinfo(to.dtype).max
    patterns = [[low, low], [high, high], [high, low], [low, high]]
    codes = torch.tensor(patterns, dtype=to.dtype).repeat(1, width // 2)
    x = torch.tensor([[1.0] * 4, [-1.0] * 4, [1, 1, -1, -1], [-1, -1, 1, 1]]).repeat(1, 64)
    x = hadamard(x) if to is INT8_ROTATED else x
    for copies in (1, 9):  # few rows and many take different kernels
        op = product(Quantized(to, codes, scales, 256))
        assert_matches(cpu, rows_of(4 * copies), x.repeat(copies, 1), op, tolerance=1e-3)


def test_zeros_stay_zero_and_a_nan_stays_in_its_row(cpu, to):
    x, weight = torch.zeros(3, 70), torch.cat([torch.zeros(1, 70), torch.ones(1, 70)])
    x[1, 69], x[2] = torch.nan, 1
    result = run(cpu, rows_of(18), x.repeat(6, 1), product(cpu.quantize(weight, to)))
    expected = torch.tensor([[0, 0], [torch.nan] * 2, [0, 70]]).repeat(6, 1)
    torch.testing.assert_close(result, expected, atol=0, rtol=1e-2, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_weights_round_as_well_as_plain_rounding_and_alike_on_every_processor(cpu, to, dtype):
    seeded(0)
    weight = (torch.randn(40, 11 * to.group) * torch.rand(40, 1)).to(dtype)
    result, portable = cpu.quantize(weight, to), CpuBackend(1, "portable").quantize(weight, to)
    assert result.codes.equal(portable.codes) and result.scales.equal(portable.scales)
    groups = weight.float().view(-1, to.group)
    step = groups.abs().amax(1, keepdim=True) / (7 if to is INT4 else 127)
    plain = ((groups / step).round() * step - groups).norm()
    assert (dequantized(result) - weight).norm() < plain * (0.9 if to is INT4 else 1.02)


def test_the_largest_weight_of_a_group_is_not_trimmed(cpu, to):
    # Trimming it lowers the squared error, and makes a model worse than plain rounding does.
    seeded(0)
    weight = torch.randn(2000, to.group)
    extreme = weight.abs().argmax(1, keepdim=True)
    kept = dequantized(cpu.quantize(weight, to)).gather(1, extreme) / weight.gather(1, extreme)
    assert (kept - 1).abs().mean() < 0.02 and kept.mean() > 0.99
