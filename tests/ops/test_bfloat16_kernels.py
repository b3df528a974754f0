"""The matrix product of `--dtype bfloat16`."""

import pytest
import torch

from headrace.ops.batch import Span
from headrace.ops.cpu.backend import CpuBackend
from tests.support.kernels import ragged_batch, run, seeded


def product(backend, x, weight, bias=None):
    batch = ragged_batch(seeded(0), [Span(0, 0, len(x))])
    return run(
        backend, batch, x, lambda _, ops, x: ops.linear(x, backend.pack_matrix(weight, bias))
    )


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
