"""Published quantized weights, in every kind of code and scaling, on every instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.cpu.native import native
from headrace.ops.grouped import FLOAT4, FLOAT8, INTEGERS, UNEVEN4, Grouped, GroupedRows, Scheme
from tests.support.kernels import rows_of, run

SCHEMES = [
    Scheme(INTEGERS[2], "float16", "minimums", True),
    Scheme(INTEGERS[3], "float16", "none", True),
    Scheme(INTEGERS[4], "float16"),
    Scheme(INTEGERS[4], "bfloat16", "zeros"),
    Scheme(INTEGERS[4], "float16", "minimums", True),
    Scheme(INTEGERS[5], "float16", "minimums"),
    Scheme(INTEGERS[6], "float16", "none", True),
    Scheme(INTEGERS[8], "float32"),
    Scheme(INTEGERS[8], "float16", "zeros"),
    Scheme(UNEVEN4, "float16"),
    Scheme(FLOAT4, "exponent"),
    Scheme(FLOAT8, "bfloat16"),
]
every_scheme = pytest.mark.parametrize(
    "scheme", SCHEMES, ids=lambda s: f"{s.codes.name}-{s.type}-{s.shift}-{s.has_factors}"
)


def random_weight(scheme, outputs, inputs, block, shuffled=False, code=None):
    rng, levels = np.random.default_rng(0), len(scheme.codes.levels)
    blocks = np.arange(inputs) // block

    def numbers(values):
        if scheme.type == "exponent":
            return (126 + np.frexp(values)[1]).astype(np.uint8)
        tensor = torch.tensor(values).to(getattr(torch, scheme.type))
        return (tensor.view(torch.uint16) if scheme.type == "bfloat16" else tensor).numpy()

    shape, groups = (outputs, blocks[-1] + 1), (outputs, -(-inputs // scheme.codes.group))
    codes = rng.integers(levels, size=(outputs, inputs), dtype=np.uint8)
    shifts = {"zeros": rng.integers(levels, size=shape), "minimums": rng.normal(size=shape)}
    factors = [rng.integers(-128, 128, groups, np.int8) for _ in range(2)]
    rows = GroupedRows(
        codes if code is None else np.full_like(codes, code),
        numbers(rng.normal(size=shape) / levels),
        numbers(shifts[scheme.shift]) if scheme.shift in shifts else None,
        *factors[: scheme.has_factors * (1 + (scheme.shift == "minimums"))],
    )

    def read(wanted):
        return GroupedRows(*(None if each is None else each[wanted] for each in rows))

    blocks = rng.permutation(blocks) if shuffled else blocks
    return Grouped(scheme, outputs, blocks, read, range(inputs))


def floats(weight):
    return torch.from_numpy(weight.floats(np.arange(weight.outputs)))


def product(backend, weight, x, bias=None):
    packed = backend.pack_matrix(weight, bias)
    return run(backend, rows_of(len(x)), x, lambda _, ops, rows: ops.linear(rows, packed))


def assert_near(result, wanted):
    assert (result - wanted).abs().max() <= 2e-5 * wanted.abs().max()


def whole_steps(rows, width):
    """Inputs that lose nothing when they are rounded to bytes, and next to nothing to words."""
    x = torch.randint(-1, 2, (rows, width), generator=torch.Generator().manual_seed(1))
    return x * torch.arange(1.0, rows + 1)[:, None]


@every_scheme
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_products_are_those_of_the_stored_weights_with_the_same_bits_in_any_batch(
    isa, scheme, dtype
):
    backend, bias = CpuBackend(2, isa, dtype), torch.linspace(-1, 1, 70)
    for inputs, block in ((608, 32), (608, 64), (576, 256)):
        weight, x = random_weight(scheme, 70, inputs, block), whole_steps(21, inputs)
        assert_near(product(backend, weight, x, bias), x @ floats(weight).T + bias)
    x = torch.randn(21, inputs, generator=torch.Generator().manual_seed(2))
    together, wanted = product(backend, weight, x), x @ floats(weight).T
    assert (together - wanted).norm() < (1e-5 if dtype == "float32" else 0.01) * wanted.norm()
    for count in (1, 2, 3, 4, 5, 7):
        assert product(backend, weight, x[-count:]).equal(together[-count:])


@every_scheme
def test_the_largest_codes_and_inputs_do_not_overflow(isa, scheme):
    x = torch.tensor([[1.0], [-1.0], [1.0]]) * torch.ones(256)
    x[2, 2::4] = x[2, 3::4] = -0.0
    for code in (0, len(scheme.codes.levels) - 1 - (scheme.codes is FLOAT8)):
        weight = random_weight(scheme, 32, 256, 256, code=code)
        assert_near(product(CpuBackend(1, isa, "auto"), weight, x), x @ floats(weight).T)


@pytest.mark.parametrize(
    ("inputs", "block", "shuffled", "wanted"),
    [(256, 64, True, range(256)), (256, 128, True, range(100, 256)), (75, 16, False, range(75))],
)
def test_a_blocks_inputs_may_lie_anywhere_and_be_cut_anywhere(isa, inputs, block, shuffled, wanted):
    weight = replace(random_weight(SCHEMES[3], 40, inputs, block, shuffled), inputs=wanted)
    x = whole_steps(9, len(wanted))
    assert_near(product(CpuBackend(2, isa, "auto"), weight, x), x @ floats(weight).T)


@every_scheme
def test_an_embedding_gives_the_stored_weights(scheme):
    weight = random_weight(scheme, 37, 300, 64 if scheme.has_factors else 50)
    backend = CpuBackend(1)
    packed = backend.pack_matrix(weight)
    rows = run(backend, rows_of(37), torch.zeros(37, 1), lambda _, ops, __: ops.embed(packed, None))
    assert rows.equal(floats(weight))


def test_the_binding_refuses_arrays_that_do_not_fit():
    processor = native.Processor("portable", 1)

    def scaling(block=32):
        return native.Scaling(native.Float.float16, block, native.Shift.none, False)

    for kind, block, inputs, order in [
        ("int4", 32, 32, []),
        ("codes4", 0, 32, []),
        ("codes4", 96, 32, []),
        ("codes4", 32, 33, []),
        ("codes4", 32, 32, [32] * 32),
    ]:
        with pytest.raises(ValueError):
            processor.grouped(kind, scaling(block), 4, inputs, order, None)
    matrix = processor.grouped("codes4", scaling(), 4, 32, [], None)
    codes, scales = np.zeros((4, 32), np.uint8), np.zeros((4, 2), np.uint8)
    processor.fill(matrix, 0, [codes, scales, None, None, None])
    for first, arrays in [(32, [codes, scales]), (0, [codes, scales[:3]]), (0, [codes, None])]:
        with pytest.raises(ValueError):
            processor.fill(matrix, first, [*arrays, None, None, None])
    with pytest.raises(ValueError, match="in pieces"):
        processor.pack(codes[:, :16].copy(), "codes4", 32, scales, None)
