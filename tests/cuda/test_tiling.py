from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.ops.cuda.tiling import MOST_SPLITS, TO_MERGE, SpanColumns, pieces_of, tiles_for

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
    for tile in tiles_for(sharers, kv_heads, 128, 2, (9, 0), 132):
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
    short, _ = tiles_for(4, 8, 128, 2, (9, 0), 132)
    pieces = pieces_of(SpanColumns(np.arange(256), starts, ones, ones * 2**30), short)
    split = pieces[pieces[:, 3] > 1]
    assert len(split) > 40 and set(split[:, 0]) == {255}
