"""Each kernel, and its twin, against the torch reference."""

import random

import numpy as np
import pytest
import torch

from headrace.ops.cuda.tiling import SPLITS
from headrace.ops.edits import Edits
from headrace.ops.interface import Draw, Span
from headrace.ops.reference.backend import ReferenceBackend
from headrace.scheduling.cache_layout import blocks_spanned
from headrace.step import BLOCK_TOKENS, Retention
from tests.support.cuda import DTYPES, TOLERANCES, cuda_backend
from tests.support.kernels import (
    assert_matches,
    batch_of,
    ragged_batch,
    random_batch,
    run,
    seeded,
    shuffled_tables,
)

pytestmark = pytest.mark.triton_kernels
REFERENCE = ReferenceBackend()


@pytest.fixture(params=["triton", "twin"])
def kind(request):
    return request.param


def poisoned_cache(backend, blocks, kv_heads, head_dim):
    cache = backend.kv_cache(0, blocks, kv_heads, head_dim)
    for tensor in cache[1:]:
        tensor.fill_(torch.nan)
    return cache


def attend(backend, cache, batch, qkv, frequencies, only_store=False):
    def op(backend, ops, qkv):
        rotation = ops.rotation(frequencies, stretches=True) if frequencies else None
        ops.rotate_and_store(qkv, rotation, cache)
        return qkv if only_store else ops.attention(qkv, rotation, cache, 0.2)

    return run(backend, batch, qkv, op)


def assert_attention_matches(kind, dtype, rng, head_dim, history, batch, rotated, sharers=None):
    """The interpreter is slow, so the twin writes the batches of `history`."""
    kv_heads, sharers = rng.randint(1, 2), sharers or rng.choice([1, 2, 3, 4, 7])
    frequencies = [rng.random() for _ in range(head_dim // 2)] if rotated else None
    width = kv_heads * (sharers + 2) * head_dim
    rows = [torch.randn(len(each.token_ids), width).to(dtype) for each in (*history, batch)]
    results = []
    for writer, reader in (
        (REFERENCE, REFERENCE),
        (cuda_backend("twin", dtype), cuda_backend(kind, dtype)),
    ):
        cache = poisoned_cache(writer, batch.block_tables.size, kv_heads, head_dim)
        for earlier, qkv in zip(history, rows, strict=False):
            attend(writer, cache, earlier, qkv, frequencies, only_store=True)
        results.append(attend(reader, cache, batch, rows[-1], frequencies))
    torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def after_history(rng, spans):
    batch = ragged_batch(rng, spans)
    before = [span._replace(start=0, length=span.start) for span in spans if span.start]
    return [batch_of(before, batch.block_tables)], batch


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("head_dim", [6, 24, 64, 128])
def test_streams_and_prompts_in_one_batch(kind, dtype, seed, head_dim):
    rng = seeded(seed * 1000 + head_dim)
    starts = [rng.randint(1, 300), *rng.choices([0, 1, 15, 16, 63, 64, 127, 128], k=3)]
    lengths = rng.sample([1, 1, rng.randint(2, 9), rng.randint(25, 45)], 4)
    spans = [
        Span(row, start, length, stretch=rng.choice([1, 2.5]))
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True))
    ]
    assert_attention_matches(kind, dtype, rng, head_dim, *after_history(rng, spans), seed)


@pytest.mark.parametrize(("head_dim", "sharers"), [(7, 1), (16, 20), (256, 2)])
def test_odd_heads_wide_heads_and_more_sharers_than_a_tile_has_rows(kind, head_dim, sharers):
    rng = seeded(head_dim)
    batches = after_history(rng, [Span(0, 70, 2), Span(1, 5, 26)])
    assert_attention_matches(kind, torch.float16, rng, head_dim, *batches, False, sharers)


@pytest.mark.parametrize("length", [1, 26])
@pytest.mark.parametrize("keep", [Retention(), Retention(8300, 4)])
def test_long_histories_are_split_and_merged(monkeypatch, length, keep):
    from headrace.ops.cuda.kernels import attention

    splits, merge = [], attention.merge

    def counted(work, *rest):
        splits.append(int(work.pieces[0, SPLITS]))
        merge(work, *rest)

    monkeypatch.setattr(attention, "merge", counted)
    rng = seeded(length)
    batches = after_history(rng, [Span(0, 8500, length, (keep,)), Span(1, 3, 1, (keep,))])
    assert_attention_matches("triton", torch.float16, rng, 16, *batches, True, sharers=2)
    assert len(splits) == 1 and splits[0] > 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sinks", [0, 4])
@pytest.mark.parametrize("window", [1, 16, 60, 200])
def test_windows_and_sinks_as_the_block_table_goes_round(kind, dtype, sinks, window):
    rng, keep = seeded(window + sinks), (Retention(window, sinks),)
    tables = shuffled_tables(rng, 4, 1 + blocks_spanned(keep[0], 30))
    ring = tables.shape[2] * BLOCK_TOKENS
    # Far round the ring; just as the ring wraps; as the window fills; among the sinks.
    spans = [(rng.randint(ring, 3 * ring), 1), (ring - 9, 27), (max(window - 2, 1), 9), (1, 2)]
    history = [
        batch_of([Span(row, at, min(16, start - at), keep)], tables)
        for row, (start, _) in enumerate(spans)
        for at in range(0, start, 16)
    ]
    batch = batch_of([Span(row, *span, keep) for row, span in enumerate(spans)], tables)
    assert_attention_matches(kind, dtype, rng, rng.choice([6, 32]), history, batch, window > 1)


def test_positions_may_pass_32_bits(kind):
    rng, keep, far = seeded(0), (Retention(20, 4),), 2**32 + 5
    tables = shuffled_tables(rng, 1, 8)
    history = [batch_of([Span(0, start, 32, keep)], tables) for start in (0, far - 32)]
    batch = batch_of([Span(0, far, 3, keep)], tables)
    assert_attention_matches(kind, torch.float32, rng, 32, history, batch, rotated=True)


def test_a_pool_may_pass_2_to_the_31_elements():
    """On the host, memory that is never touched takes no room."""
    backend, blocks = cuda_backend(dtype=torch.float16), 2**31 // (BLOCK_TOKENS * 64) + 2
    cache, qkv = backend.kv_cache(0, blocks, 1, 64), torch.randn(20, 3 * 64).half()

    def in_blocks(backend, cache, *table):
        batch = batch_of([Span(0, 0, 20)], np.array([[table]], np.int32))
        return attend(backend, cache, batch, qkv, None)

    expected = in_blocks(REFERENCE, REFERENCE.kv_cache(0, 2, 1, 64), 0, 1)
    result = in_blocks(backend, cache, blocks - 1, blocks - 2)
    torch.testing.assert_close(result, expected, atol=4e-3, rtol=4e-3)
    assert cache.values[-1, 0].cpu().equal(qkv[:16, 128:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("result", ["normed", "residual"])
def test_add_norm(kind, dtype, seed, result):
    rng, centered = seeded(seed), seed >= 2
    batch, width = random_batch(rng, longest=3), rng.randint(2, 700)
    x, update = (torch.randn(2, len(batch.token_ids), width) * 3 + 1).to(dtype)
    weight, bias = torch.randn(2, width)

    def op(backend, ops, residual):
        norm = backend.pack_norm(weight, bias if centered else None, 1e-2, centered)
        added = ops.embed(backend.pack_matrix(update), None) if seed % 2 else None
        normed = ops.add_norm(added, residual, norm)
        return normed if result == "normed" else residual

    assert_matches(cuda_backend(kind, dtype), batch, x, op, TOLERANCES[dtype])


@pytest.mark.parametrize("head_dim", [6, 64, 80])
def test_head_norms(kind, head_dim):
    batch, weights = random_batch(seeded(head_dim), longest=3), torch.randn(2, head_dim)

    def op(backend, ops, qkv):
        queries, keys = (backend.pack_norm(weight, None, 1e-3, False) for weight in weights)
        ops.norm_heads(qkv, queries, keys, backend.kv_cache(0, 1, 2, head_dim))
        return qkv

    assert_matches(cuda_backend(kind), batch, torch.randn(len(batch.token_ids), 10 * head_dim), op)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(kind, dtype, activation, gated):
    batch = random_batch(seeded(gated), longest=3)
    x = (torch.randn(len(batch.token_ids), 2 * 1100) * 4).to(dtype)
    x[0, :2] = torch.tensor([-500.0, 500.0])

    def op(backend, ops, x):
        return ops.activate(x, activation, gated)

    assert_matches(cuda_backend(kind, dtype), batch, x, op, TOLERANCES[dtype])


@pytest.mark.parametrize("width", [1, 7, 333, 9001])
def test_sample(kind, width):
    rng, backend = seeded(width), cuda_backend(kind)
    logits = torch.randn(30, width) * 4 - 2
    logits[::2] = logits[::2].bfloat16()  # with ties, as a 16-bit model's have
    logits[:, 1::5], logits[:, 2::50] = -torch.inf, -1e30
    draws = [
        Draw(
            temperature=rng.choice([0, 1e-5, 0.3, 1, 2.5]),
            top_k=rng.choice([0, 1, 2, 40, width - 1, 2**31 - 1]),
            top_p=rng.choice([1, 1, 0.9, 0.3, 1e-9]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            uniform=rng.random(),
        )
        for _ in logits
    ]
    result = backend.sample(logits.to(backend.device), draws)
    assert result.tolist() == REFERENCE.sample(logits, draws).tolist()


@pytest.mark.parametrize("draw", [Draw(), Draw(1.0, 5, 0.5, 0.1, 0.0)])
def test_rows_with_no_usable_token_say_so_and_a_tie_goes_to_the_lowest_id(kind, draw):
    backend, logits = cuda_backend(kind), torch.zeros(5, 5000)
    logits[0, 0] = logits[1, 4999] = torch.nan
    logits[2, 20], logits[3], logits[4, [4100, 9, 4105]] = torch.inf, -torch.inf, 50
    assert backend.sample(logits.to(backend.device), [draw] * 5).tolist() == [-1, -1, -1, -1, 9]


def test_edits_and_rankings_are_those_of_the_host():
    rng, backend = seeded(0), cuda_backend()
    expected, edits = torch.randn(4, 45), Edits()
    logits = expected.to(backend.device, copy=True)
    for row in (3, 0):
        edits.bias(row, rng.sample(range(45), 9), torch.randn(9).numpy())
        edits.scale_down(row, rng.sample(range(45), 30), 1.7)
        edits.penalize(row, rng.sample(range(45), 9), 0.5)
        edits.ban(row, [7, 7, 44])
    edits.allow_only(3, random.Random(0).randbytes(8))
    edits.allow_only(1, b"\x81\x0f")
    REFERENCE.edit(expected, edits)
    backend.edit(logits, edits)
    torch.testing.assert_close(logits.cpu(), expected)
    assert expected[1].isfinite().nonzero().flatten().tolist() == [0, 7, 8, 9, 10, 11]

    ids, counts = torch.tensor([5, 0, 9, 44]), [3, 0, 99, 1]
    ranked = backend.rank(logits, ids.to(backend.device), counts)()
    assert ranked == REFERENCE.rank(logits.cpu(), ids, counts)()
