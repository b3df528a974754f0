"""Each kernel against the torch reference, on random ragged shapes and every instruction set."""

import random

import numpy as np
import pytest
import torch

from headrace.errors import InvalidOptionError
from headrace.ops.cpu.backend import CpuBackend, instruction_sets
from headrace.ops.interface import Batch, Span
from headrace.step import Retention
from tests.support.kernels import assert_matches, ragged_batch, random_batch, run, seeded

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SEEDS = range(8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [*range(1, 15), 25, 97, 300])
def test_linear(cpu, dtype, rows):
    rng = seeded(rows)
    inputs, outputs = rng.randint(1, 1200), rng.randint(1, 200)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if rows % 2 else None

    def op(backend, ops, x):
        return ops.linear(x, backend.pack_matrix(weight, bias))

    assert_matches(cpu, ragged_batch(rng, [Span(0, 0, rows)]), torch.randn(rows, inputs), op)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_weight_is_widened_exactly(cpu, dtype):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    batch = ragged_batch(random.Random(0), [Span(0, 0, 1)])

    def product(backend, ops, x):
        return ops.linear(x, backend.pack_matrix(weights[:, None]))

    by_product = run(cpu, batch, torch.ones(1, 1), product)
    by_embedding = run(cpu, batch, weights[None], lambda backend, ops, x: x)
    for result in (by_product, by_embedding):
        torch.testing.assert_close(result[0], weights.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_with_positions_and_selected_outputs(cpu, dtype):
    rng = seeded(0)
    spans = [Span(0, 70, 9), Span(1, 0, 30)]
    table = ragged_batch(rng, spans).block_tables
    batch = Batch(rng.choices(range(75), k=39), spans, table, outputs=[38, 8, 0])
    tokens, positions = torch.randn(75, 37).to(dtype), torch.randn(80, 37).to(dtype)

    def op(backend, ops, _):
        return ops.embed(backend.pack_matrix(tokens), backend.pack_matrix(positions), 1.5)

    assert_matches(cpu, batch, tokens, op, tolerance=0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("result", ["normed", "residual"])
def test_add_norm(cpu, seed, centered, result):
    rng = seeded(seed)
    batch, width = random_batch(rng), rng.randint(2, 700)
    x, update = torch.randn(2, len(batch.token_ids), width) * 3 + 1
    weight, bias = torch.randn(2, width)

    def op(backend, ops, residual):
        norm = backend.pack_norm(weight, bias if centered else None, 1e-2, centered)
        added = ops.embed(backend.pack_matrix(update), None) if seed % 2 else None
        normed = ops.add_norm(added, residual, norm)
        return normed if result == "normed" else residual

    assert_matches(cpu, batch, x, op)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(cpu, seed, kind, gated):
    rng = seeded(seed)
    batch = random_batch(rng)
    x = torch.randn(len(batch.token_ids), 2 * rng.randint(2, 300)) * 4
    x[0, :2] = torch.tensor([-500.0, 500.0])
    assert_matches(cpu, batch, x, lambda backend, ops, x: ops.activate(x, kind, gated))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": [0, 4]}, "outside the vocabulary"),
        ({"token_ids": [0, -1]}, "outside the vocabulary"),
        ({"token_ids": [0]}, "too many tokens"),
        ({"spans": [Span(0, 0, 1)]}, "do not cover"),
        ({"token_ids": [0] * 5, "spans": [Span(0, 0, 5)]}, "more tokens than"),
        ({"spans": [Span(1, 0, 2)]}, "outside the block table"),
        ({"spans": [Span(0, 15, 2)]}, "past its block table"),
        ({"block_tables": np.array([[[2]]], np.int32)}, "outside the cache"),
        ({"spans": [Span(0, 0, 2, ())]}, "a retention for each"),
        ({"spans": [Span(0, 0, 2, (Retention(8, 17),))]}, "sinks must fit"),
        ({"outputs": [2]}, "not one of the batch's"),
        ({"outputs": [0, 1]}, "too many outputs"),
    ],
)
def test_a_bad_batch_is_refused_before_any_kernel_runs(change, message):
    backend = CpuBackend(1)
    table, cache = backend.pack_matrix(torch.ones(4, 24)), backend.kv_cache(0, 2, 1, 8)

    def attend(ops):
        return ops.select_outputs(ops.attention(ops.embed(table, None), None, cache, 1.0))

    forward = backend.compile(attend, 4, 1)
    good = {"token_ids": [0, 1], "spans": [Span(0, 0, 2)], "outputs": [1]}
    good["block_tables"] = np.array([[[1]]], np.int32)
    with pytest.raises(ValueError, match=message):
        forward(Batch(**good | change))
    assert forward(Batch(**good)).shape == (1, 8)


def test_the_portable_path_is_always_there_and_a_missing_one_is_named():
    assert instruction_sets()[-1] == "portable"
    with pytest.raises(InvalidOptionError, match=r"cpu_isa is 'sve'.*portable"):
        CpuBackend(1, "sve")
