"""Rotation and paged attention against the reference, in a cache whose other slots are NaN."""

import random

import pytest
import torch

from headrace.ops.interface import Span
from headrace.ops.reference.backend import ReferenceBackend
from headrace.scheduling.cache_layout import blocks_spanned
from headrace.step import BLOCK_TOKENS, Retention
from tests.support.kernels import (
    assert_matches,
    batch_of,
    ragged_batch,
    random_batch,
    run,
    seeded,
    shuffled_tables,
)


def attend(backend, shape, steps, frequencies):
    """Runs (batch, qkv) steps over one cache; gives all their results."""
    kv_heads, head_dim = shape
    blocks = steps[0][0].block_tables.size
    cache = backend.kv_cache(0, blocks, kv_heads, head_dim)
    poison = ragged_batch(random.Random(0), [Span(0, 0, blocks * BLOCK_TOKENS)])
    nans = torch.full((blocks * BLOCK_TOKENS, 3 * kv_heads * head_dim), torch.nan)

    def op(backend, ops, qkv):
        rotation = ops.rotation(frequencies) if frequencies else None
        ops.rotate_and_store(qkv, rotation, cache)
        return ops.attention(qkv, rotation, cache, head_dim**-0.5)

    run(backend, poison, nans, op)
    return torch.cat([run(backend, batch, qkv, op) for batch, qkv in steps])


def assert_attention_matches(cpu, rng, head_dim, batches, rotated):
    kv_heads, group = rng.randint(1, 3), rng.choice([1, 2, 3, 4, 7])
    width = kv_heads * (group + 2) * head_dim
    steps = [(each, torch.randn(len(each.token_ids), width) * 1.5) for each in batches]
    frequencies = [rng.random() for _ in range(head_dim // 2)] if rotated else None
    expected = attend(ReferenceBackend(), (kv_heads, head_dim), steps, frequencies)
    assert expected.isfinite().all()
    result = attend(cpu, (kv_heads, head_dim), steps, frequencies)
    torch.testing.assert_close(result, expected, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("head_dim", [6, 24, 64, 80, 128])
def test_full_attention(cpu, seed, head_dim):
    rng = seeded(seed * 1000 + head_dim)
    starts = rng.choices([1, 15, 16, 63, 64, rng.randint(1, 200)], k=rng.randint(1, 4))
    spans = [Span(i, start, rng.choice([1, rng.randint(1, 120)])) for i, start in enumerate(starts)]
    batch = ragged_batch(rng, spans)
    history = batch_of([Span(span.row, 0, span.start) for span in spans], batch.block_tables)
    assert_attention_matches(cpu, rng, head_dim, [history, batch], rotated=seed % 2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sinks", [0, 4])
@pytest.mark.parametrize("window", [1, 5, 16, 60, 64, 100])
def test_windows_and_sinks_as_the_block_table_goes_round(cpu, seed, sinks, window):
    rng, chunk = seeded(seed * 1000 + window), 40
    keep = Retention(window, sinks)
    tables = shuffled_tables(rng, 2, 1 + blocks_spanned(keep, chunk))
    batches, starts = [], [0, 0]
    while min(starts) < 1.5 * tables.shape[2] * BLOCK_TOKENS:
        lengths = [rng.choice([1, chunk, rng.randint(1, chunk)]) for _ in starts]
        spans = [Span(row, starts[row], lengths[row], (keep,)) for row in (0, 1)]
        batches.append(batch_of(spans, tables))
        starts = [span.start + span.length for span in spans]
    assert_attention_matches(cpu, rng, rng.choice([6, 64]), batches, rotated=seed > 0)


def test_angles_stay_exact_past_the_reach_of_float32_and_int32(cpu):
    """Only distances matter in a window, so moving a sequence far out must change nothing."""
    rng, keep = seeded(0), (Retention(20),)
    qkv, tables = torch.randn(60, 3 * 32), shuffled_tables(rng, 1, 8)
    frequencies = [rng.random() for _ in range(16)]
    warm_up = torch.zeros(64, 3 * 32)

    def at(start):
        before = batch_of([Span(0, start - 64, 64, keep)], tables)
        steps = [(before, warm_up), (batch_of([Span(0, start, 60, keep)], tables), qkv)]
        return attend(cpu, (1, 32), steps, frequencies)[64:]

    torch.testing.assert_close(at(2**32 + 5), at(64), atol=1e-4, rtol=0)


@pytest.mark.parametrize("head_dim", [6, 64, 80])
def test_head_norms(cpu, head_dim):
    batch = random_batch(seeded(head_dim))
    weights = torch.randn(2, head_dim)

    def op(backend, ops, qkv):
        queries, keys = (backend.pack_norm(weight, None, 1e-3, False) for weight in weights)
        ops.norm_heads(qkv, queries, keys, backend.kv_cache(0, 99, 2, head_dim))
        return qkv

    assert_matches(cpu, batch, torch.randn(len(batch.token_ids), 10 * head_dim) * 3, op)
