"""What each dtype computes on a CPU, and that its integers neither overflow nor hide a NaN."""

from functools import partial

import pytest
import torch

from headrace.cache_spec import CacheSpec, Pool
from headrace.ops.batch import Span
from headrace.ops.cpu.arithmetic import Arithmetic
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.quantized import FORMATS
from headrace.step import Retention
from tests.support.kernels import attend, batch_of, rows_of, run, seeded, shuffled_tables
from tests.support.reference import ReferenceBackend

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EVERYTHING = Retention()


@pytest.mark.parametrize(
    ("isa", "dtype", "has_bfloat16", "stored", "weights", "cache"),
    [
        ("avx2", "auto", False, BF16, "bfloat16_as_int12", "int16"),
        ("avx512_vnni", "auto", True, F16, "float16_as_int12", "int16"),
        ("avx512_vnni", "auto", True, F32, "float32", "int16"),
        ("amx", "auto", True, BF16, "bfloat16_as_int12", "int16"),
        ("neon_dot", "auto", False, BF16, "bfloat16", "int16"),
        ("portable", "auto", False, BF16, "bfloat16", "float32"),
        ("avx512_vnni", "float32", True, BF16, "bfloat16", "float32"),
        ("avx2", "float16", False, F32, "float32_as_int12", "int16"),
        ("avx512_vnni", "bfloat16", True, BF16, "bfloat16_pairs", "int16"),
        ("avx512_vnni", "bfloat16", True, F16, "float16_as_int12", "int16"),
        ("avx512_vnni", "bfloat16", False, BF16, "bfloat16_as_int12", "int16"),
    ],
)
def test_the_table(isa, dtype, has_bfloat16, stored, weights, cache):
    chosen = Arithmetic.chosen(isa, dtype, "auto", has_bfloat16)
    assert (chosen.format_of(stored), chosen.cache) == (weights, cache)
    assert Arithmetic.chosen(isa, dtype, "int8", has_bfloat16).cache == "int8"


@pytest.fixture(scope="module")
def halves(isa):
    return CpuBackend(2, isa, "float16")


def product(backend, x, weight):
    def op(backend, ops, x):
        return ops.linear(x, backend.pack_matrix(weight))

    return run(backend, rows_of(len(x)), x, op)


@pytest.mark.parametrize("kind", ["int12", "int8_rotated", "int4"])
def test_many_rows_get_the_bits_that_each_gets_alone(halves, kind):
    """Alone, a row takes the plain product; among many, Winograd's or that of tiles."""
    for rows, width in [(16, 8), (17, 70), (40, 256), (101, 600)]:
        seeded(rows)
        # Extremes of both signs, where an input plus a weight is at its largest.
        x, weight = torch.randn(rows, width), torch.randn(70, width).clamp(-1, 1).half()
        x[::2] *= torch.rand(width) < 0.05
        x[::2] = x[::2].sign()
        weight = weight if kind == "int12" else halves.quantize(weight, FORMATS[kind])
        alone = torch.cat([product(halves, row[None], weight) for row in x])
        assert product(halves, x, weight).equal(alone)


def test_every_12_bit_code_comes_back_from_every_place(halves):
    codes = torch.arange(-2047.0, 2048)[:, None].repeat(1, 9)
    codes[:, 8] = 2047  # which makes the scale 1
    codes[:, 1:8:2] *= -1

    def op(backend, ops, _):
        return ops.embed(backend.pack_matrix(codes), None)

    assert run(halves, rows_of(len(codes)), codes, op).equal(codes)
    for rows in (9, 45):  # unpacked in registers, and once for all rows
        assert product(halves, 32767 * torch.eye(9).repeat(5, 1)[:rows], codes)[:9].allclose(
            32767 * codes.T, 1e-6
        )


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e30])
def test_equal_weights_and_inputs_overflow_no_sum(halves, size):
    x, weight = (
        torch.tensor([[size], [-size]]).repeat(1, 1000),
        torch.tensor([[3.0], [-3.0]]).repeat(1, 1000),
    )
    for rows in (x, x.repeat(20, 1)):
        torch.testing.assert_close(
            product(halves, rows, weight), rows @ weight.T, atol=0, rtol=1e-3
        )


def test_among_many_rows_too_a_nan_stays_in_its_own(halves):
    x, weight = torch.ones(40, 300), torch.ones(4, 300)
    x[17, 299] = torch.nan
    broken = product(halves, x, weight).isnan()
    assert broken[17].all() and broken.sum() == 4


def test_prepared_rows_do_not_take_the_memory_of_a_norms_dropped_update(halves):
    seeded(0)
    x, weight = torch.randn(200, 130), torch.randn(8, 130)  # as wide as its prepared form

    def op(backend, ops, residual, keeps):
        update = ops.embed(backend.pack_exactly(x), None)
        normed = ops.add_norm(
            update, residual, backend.pack_norm(torch.ones(130), None, 0.1, False)
        )
        update = update if keeps else None
        return ops.linear(normed, backend.pack_matrix(weight))

    kept, dropped = (
        run(halves, rows_of(200), x, partial(op, keeps=each)) for each in (True, False)
    )
    assert kept.equal(dropped)


def test_a_huge_input_spoils_only_its_own_group(halves):
    seeded(0)
    x, weight = torch.randn(1, 512), torch.randn(40, 512)
    x[0, 3], weight[:, :256] = 1e6, 0
    torch.testing.assert_close(product(halves, x, weight), x @ weight.T, atol=0.05, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_row_or_column(halves, bad):
    x, weight = torch.ones(3, 300), torch.ones(4, 300)
    x[1, 299] = weight[2, 0] = bad
    assert product(halves, x, weight).isfinite().equal((x @ weight.T).isfinite())


@pytest.fixture(scope="module", params=["float32", "int16", "int8"])
def caching(request, isa):
    return lambda threads=2: CpuBackend(threads, isa, kv_cache_dtype=request.param)


def attended(backend, qkv, chunks, head_dim=32, keep=(EVERYTHING,)):
    tables, results, start = shuffled_tables(seeded(0), 1, len(qkv) // 16 + 2), [], 0
    cache = backend.kv_cache(CacheSpec(1, head_dim), Pool(0, tables.size))
    for rows in qkv.split(chunks):
        batch, start = batch_of([Span(0, start, len(rows), keep)], tables), start + len(rows)
        results.append(attend(backend, cache, batch, rows, [0.3] * 4 * (keep[0].sinks > 0)))
    return torch.cat(results)


@pytest.mark.parametrize("keep", [EVERYTHING, Retention(700), Retention(600, 4)])
def test_a_history_gives_the_same_bits_split_over_threads_or_not(caching, keep):
    seeded(0)
    qkv = torch.randn(1600, 5 * 32)
    whole = attended(caching(1), qkv, 1600, keep=(keep,))
    chunks = [500, 11, 2, 1, 90, 419, 1, 1, 30, 500, 20, 24, 1]
    assert attended(caching(3), qkv, chunks, keep=(keep,)).equal(whole)


def assert_attends_as_float32(backend, q, k, v):
    qkv, tolerance = torch.cat([q, k, v], 1), 0.1 if backend.arithmetic.cache == "int8" else 1e-3
    result, expected = (
        attended(each, qkv, len(qkv), q.shape[1]) for each in (backend, ReferenceBackend())
    )
    assert ((result - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize("size", [1e-12, 1, 1e25])
def test_equal_keys_and_values_overflow_no_sum(caching, size):
    ones = torch.ones(130, 256)
    assert_attends_as_float32(
        caching(), ones, ones * torch.linspace(1, 1.01, 130)[:, None], ones * size
    )


def test_a_sink_with_no_value_does_not_drown_a_long_faint_history(caching):
    q, k, v = torch.zeros(3, 700, 32)
    q[:, 0], k[0, 0], v[1:] = 1, 60, 1  # the first key has e^12 times the weight of another
    assert_attends_as_float32(caching(), q, k, v)


@pytest.mark.parametrize("column", [0, 32, 64], ids=["query", "key", "value"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_attention(caching, column, bad):
    qkv = torch.ones(80, 96)
    qkv[70, column + 5] = bad
    finite = attended(caching(), qkv, [70, 10]).isfinite().all(1)
    assert finite[:70].all() and not finite[70]


def test_the_cache_takes_a_half_or_a_quarter():
    sizes = [
        CpuBackend(1, kv_cache_dtype=kind).block_bytes(CacheSpec(1, 64))
        for kind in ("float32", "int16", "int8")
    ]
    assert sizes == [8192, 4096 + 64, 2048 + 64]
