"""The matrix product of `--dtype bfloat16`."""

import pytest
import torch

from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.interface import Span
from tests.support.kernels import ragged_batch, run, seeded
from tests.support.processor import needs_bfloat16


def product(backend, x, weight, bias=None):
    batch = ragged_batch(seeded(0), [Span(0, 0, len(x))])
    return run(
        backend, batch, x, lambda _, ops, x: ops.linear(x, backend.pack_matrix(weight, bias))
    )


@needs_bfloat16
@pytest.mark.parametrize("rows", [*range(1, 15), 25, 97, 300])
def test_it_is_the_product_of_rounded_inputs_and_a_row_gives_the_same_bits_alone(rows):
    rng = seeded(rows)
    inputs, outputs = 2 * rng.randint(0, 600) + 1 + rows % 2, rng.randint(1, 200)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    x, bias, backend = (
        torch.randn(rows, inputs),
        torch.randn(outputs),
        CpuBackend(3, dtype="bfloat16"),
    )
    result = product(backend, x, weight, bias)
    expected = x.bfloat16().float() @ weight.float().T + bias
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=2e-5)
    assert torch.equal(product(backend, x[-1:], weight, bias), result[-1:])


@needs_bfloat16
def test_a_tied_embedding_reads_the_paired_weights_exactly():
    rng, table = seeded(0), torch.randn(45, 37).bfloat16()
    batch = ragged_batch(rng, [Span(0, 0, 45)])
    rows = run(CpuBackend(1, dtype="bfloat16"), batch, table, lambda backend, ops, x: x)
    assert torch.equal(rows, table.float())


@pytest.mark.parametrize(
    ("isa", "dtype", "stored"),
    [
        ("auto", "auto", torch.bfloat16),
        ("portable", "bfloat16", torch.bfloat16),
        ("auto", "bfloat16", torch.float16),
        ("auto", "bfloat16", torch.float32),
    ],
)
def test_otherwise_inputs_are_not_rounded(isa, dtype, stored):
    x = torch.tensor([[1 + 2**-12]])
    assert product(CpuBackend(1, isa, dtype), x, torch.ones(1, 1, dtype=stored)) == x
