import heapq
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.ops.cuda.tiling import MOST_SPLITS, TO_MERGE, SpanColumns, pieces_of, tile_for

# With heads of 128 in 16 bits.
H100 = 128, 2, (9, 0), 132, 227 * 1024
SPANS = st.tuples(
    st.one_of(st.integers(0, 300), st.integers(0, 2**33)),
    st.one_of(st.just(1), st.integers(1, 400)),
    st.sampled_from([1, 500, 10**5, 2**30]),
)


@settings(max_examples=300)
@given(st.lists(SPANS, min_size=1, max_size=40), st.sampled_from([1, 4, 7, 71]), st.integers(1, 40))
def test_pieces_cover_each_token_once_and_fit_the_buffers(spans, sharers, kv_heads):
    starts, lengths, reaches = np.array(spans).T
    columns = SpanColumns(lengths.cumsum() - lengths, starts, lengths, reaches)
    span_of, covered = np.repeat(range(len(spans)), lengths), []
    for tile in (tile_for(short, sharers, kv_heads, *H100) for short in (True, False)):
        pieces, by_tile = pieces_of(columns, tile), defaultdict(list)
        for index, (first, tokens, split, splits, _) in enumerate(pieces.tolist()):
            by_tile[first, tokens, splits].append((index - split, split))
            assert splits == 1 or index < 2 * tile.enough_pieces
        for (first, tokens, splits), found in by_tile.items():
            assert found == [(found[0][0], split) for split in range(splits)]
            assert 0 < tokens * sharers <= tile.rows and splits <= MOST_SPLITS
            assert span_of[first] == span_of[first + tokens - 1]
            covered += range(first, first + tokens)
        to_merge = [found[0][0] for found in by_tile.values() if len(found) > 1]
        assert pieces[:, TO_MERGE].tolist() == to_merge + [-1] * (len(pieces) - len(to_merge))
        assert len(pieces) <= len(by_tile) + tile.enough_pieces
        assert len(to_merge) <= tile.enough_pieces
    assert sorted(covered) == list(range(lengths.sum()))


def test_one_long_stream_among_many_short_ones_is_the_only_one_split():
    ones, starts = np.ones(256, np.int64), np.array([100] * 255 + [100_000])
    short = tile_for(True, 4, 8, *H100)
    pieces = pieces_of(SpanColumns(np.arange(256), starts, ones, ones * 2**30), short)
    split = pieces[pieces[:, 3] > 1]
    assert len(split) > 40 and set(split[:, 0]) == {255}


@pytest.mark.parametrize("at_once", [132, 264, 528])
def test_256_uneven_streams_end_together(at_once):
    """Programs start in turn, each KV head of a piece after the other, as places come free."""
    ones, starts = (
        np.ones(256, np.int64),
        np.random.default_rng(0).lognormal(6.5, 0.8, 256).astype(int),
    )
    pieces = pieces_of(
        SpanColumns(np.arange(256), starts, ones, ones * 2**30), tile_for(True, 4, 8, *H100)
    )
    costs, ends = ((starts[pieces[:, 0]] + 1) / pieces[:, 3]).repeat(8), [0.0] * at_once
    for cost in costs:
        heapq.heapreplace(ends, ends[0] + cost)
    assert max(ends) <= 1.05 * costs.sum() / at_once
