"""Feeds any rows to a single op, on any back end."""

import random

import numpy as np
import torch

from headrace.ops.interface import Batch, Span
from headrace.ops.reference.backend import ReferenceBackend
from headrace.step import blocks_for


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


def run(backend, batch, x, op):
    def forward(ops):
        return ops.select_outputs(op(backend, ops, ops.embed(backend.pack_matrix(x), None)))

    return backend.compile(forward, len(batch.token_ids), len(batch.outputs))(batch).cpu().clone()


def assert_matches(backend, batch, x, op, tolerance=2e-5):
    expected = run(ReferenceBackend(), batch, x, op)
    torch.testing.assert_close(run(backend, batch, x, op), expected, atol=tolerance, rtol=tolerance)
