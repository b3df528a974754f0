"""Feeds any rows to a single op, on any back end."""

import random
from copy import copy

import numpy as np
import torch

from headrace.cache_spec import CacheSpec, Pool
from headrace.ops.batch import Batch, Span
from headrace.step import BLOCK_TOKENS, blocks_for
from tests.support.reference import ReferenceBackend, Unchecked


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def batch_of(spans, tables):
    """Token i has id i, so that an embedding can feed any rows to an op."""
    tokens = list(range(sum(span.length for span in spans)))
    return Batch(tokens, spans, tables, tokens)


def shuffled_tables(rng, rows, width):
    return np.array(rng.sample(range(rows * width), rows * width), np.int32).reshape(1, rows, width)


def ragged_batch(rng, spans):
    width = max(blocks_for(span.start + span.length) for span in spans)
    return batch_of(spans, shuffled_tables(rng, len(spans), width))


def random_batch(rng, longest=40):
    lengths = [rng.choice([1, rng.randint(1, longest)]) for _ in range(rng.randint(1, 5))]
    return ragged_batch(rng, [Span(i, rng.randint(0, 90), n) for i, n in enumerate(lengths)])


def rows_of(count):
    return ragged_batch(random.Random(0), [Span(0, 0, count)])


def after_history(rng, spans):
    batch = ragged_batch(rng, spans)
    before = [span._replace(start=0, length=span.start) for span in spans if span.start]
    return [batch_of(before, batch.block_tables)], batch


def run(backend, batch, x, op, selects=True):
    def forward(ops):
        result = op(backend, ops, ops.embed(backend.pack_exactly(x), None))
        return ops.select_outputs(result) if selects else result

    return (
        backend.compile(forward, len(batch.token_ids), len(batch.outputs))(batch)
        .float()
        .cpu()
        .clone()
    )


def assert_matches(backend, batch, x, op, tolerance=2e-5):
    result, expected = (run(each, batch, x, op) for each in (backend, ReferenceBackend()))
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)
    return result


def attend(backend, cache, batch, qkv, frequencies, only_store=False):
    def op(backend, ops, qkv):
        rotation = ops.rotation(frequencies, 1.1, "stretch") if frequencies else None
        ops.rotate_and_store(qkv, rotation, cache)
        return qkv if only_store else ops.attention(qkv, rotation, cache, 0.2)

    return run(backend, batch, qkv, op)


def writer_for(backend):
    """The interpreter is slow, so torch writes a history."""
    writer = copy(backend)
    writer.kernels = Unchecked("fallback")
    return writer


def assert_attention_matches(target, rng, head_dim, history, batch, pairs, sharers=None):
    """In a cache whose other slots are NaN. `pairs` of each head rotate."""
    kv_heads, sharers = rng.randint(1, 2), sharers or rng.choice([1, 2, 3, 4, 7])
    frequencies, width = [rng.random() for _ in range(pairs)], kv_heads * (sharers + 2) * head_dim
    rows = [target.random(len(each.token_ids), width) for each in (*history, batch)]
    blocks, results = batch.block_tables.size, []
    nans = torch.full((blocks * BLOCK_TOKENS, 3 * kv_heads * head_dim), torch.nan)
    for backend in (target.backend, ReferenceBackend()):
        cache = backend.kv_cache(CacheSpec(kv_heads, head_dim), Pool(0, blocks))
        writer = writer_for(backend)
        attend(writer, cache, rows_of(len(nans)), nans, None, only_store=True)
        for earlier, qkv in zip(history, rows, strict=False):
            attend(writer, cache, earlier, qkv, frequencies, only_store=True)
        results.append(attend(backend, cache, batch, rows[-1], frequencies))
    assert results[1].isfinite().all()
    torch.testing.assert_close(*results, atol=target.tolerance, rtol=target.tolerance)
