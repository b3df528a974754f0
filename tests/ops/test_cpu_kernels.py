"""What is particular to the CPU's kernels. test_op_cases.py has the rest."""

import random

import numpy as np
import pytest
import torch

from headrace.cache_spec import CacheSpec, Pool
from headrace.errors import InvalidOptionError
from headrace.ops.batch import Batch, Span
from headrace.ops.cpu.backend import CpuBackend, instruction_sets
from headrace.step import Retention
from tests.support.kernels import (
    attend,
    batch_of,
    ragged_batch,
    run,
    seeded,
    shuffled_tables,
)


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
    table, cache = (
        backend.pack_matrix(torch.ones(4, 24)),
        backend.kv_cache(CacheSpec(1, 8), Pool(0, 2)),
    )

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


def test_angles_stay_exact_past_the_reach_of_float32_and_int32(cpu):
    """Only distances matter in a window, so moving a sequence far out must change nothing."""
    rng, keep = seeded(0), (Retention(20),)
    qkv, tables = torch.randn(60, 3 * 32), shuffled_tables(rng, 1, 8)
    frequencies = [rng.random() for _ in range(16)]

    def at(start):
        cache, before = cpu.kv_cache(CacheSpec(1, 32), Pool(0, 8)), [Span(0, start - 64, 64, keep)]
        attend(cpu, cache, batch_of(before, tables), torch.zeros(64, 3 * 32), frequencies)
        return attend(cpu, cache, batch_of([Span(0, start, 60, keep)], tables), qkv, frequencies)

    torch.testing.assert_close(at(2**32 + 5), at(64), atol=1e-4, rtol=0)


def test_a_step_with_no_output_rows_samples_nothing(cpu):
    # The strides that numpy 2 gives such an array. Not through numpy, since version 1 mends them.
    assert cpu._processor.sample(torch.empty_strided((0, 5), (0, 0)), []) == []


@pytest.mark.parametrize(("start", "tokens"), [(0, 24), (0, 512), (3000, 1), (3000, 8), (3000, 48)])
def test_attention_has_a_task_for_each_of_32_threads(start, tokens):
    backend, batch = CpuBackend(32), ragged_batch(random.Random(0), [Span(0, start, tokens)])
    cache = backend.kv_cache(CacheSpec(8, 16), Pool(0, batch.block_tables.size))
    table = backend.pack_matrix(torch.zeros(tokens, 48 * 16))
    forward = backend.compile(
        lambda ops: ops.attention(ops.embed(table, None), None, cache, 1.0), tokens, tokens
    )
    _, attention, _ = backend.time_tasks(lambda: forward(batch))
    assert len(attention) >= 32
