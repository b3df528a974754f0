"""A batch as tensors on the device, in memory of its own size or in a graph's fixed buffers."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.ops.cuda.card import StandIn
from headrace.ops.cuda.tiling import (
    PIECE_FIELDS,
    TO_MERGE,
    Integers,
    SpanColumns,
    Tile,
    pieces_of,
)
from headrace.ops.interface import Batch, Spans
from headrace.step import Retention

# The columns of the table of tokens. ROW is -1 for padding. OUTPUT is a list of its own: the
# batch's outputs. SINK_SHIFT moves a query to where it stands against the sinks. LOG_STRETCH holds
# the bits of a float64. WINDOW and SINKS come again for each further cache group.
ID, POSITION, ROW, OUTPUT, SINK_SHIFT, LOG_STRETCH, WINDOW, SINKS = range(8)
_FAR = 2**62


class Work(NamedTuple):
    pieces: Tensor
    # No fewer than the tiles that are split.
    merges: int


class Mirror:
    """What stays on the device from step to step."""

    def __init__(self, card: StandIn, batch: Batch) -> None:
        self.card = card
        self.block_tables = card.upload(batch.block_tables)
        self.awaited = torch.zeros(batch.block_tables.shape[1], device=card.device).long()

    def update(self, batch: Batch) -> None:
        if batch.changed is None:
            self.card.fill(self.block_tables, batch.block_tables)
        elif batch.changed:
            entries = np.array(batch.changed, np.int32)
            both = self.card.upload(np.array([entries, batch.block_tables.take(entries)]))
            self.block_tables.view(-1).index_put_((both[0],), both[1])
        if batch.awaited is not None:
            self.awaited[: len(batch.awaited)] = batch.awaited


class Feed:
    def __init__(self, mirror: Mirror, batch: Batch) -> None:
        self.mirror = mirror
        table, self._spans = _tabulate(batch)
        self.tokens = mirror.card.upload(table)
        self.outputs = self.tokens[: len(batch.outputs), OUTPUT]
        self._work: dict[Tile, Work | None] = {}

    def token_ids(self) -> Tensor:
        ids = self.tokens[:, ID]
        # A sample of -1 has failed its request, but this step was launched before anyone knew.
        return ids.where(ids >= 0, self.mirror.awaited[(-1 - ids).clamp(min=0)]).clamp(min=0)

    def work(self, tile: Tile) -> Work | None:
        if tile not in self._work:
            self._work[tile] = self._plan(tile)
        return self._work[tile]

    def _plan(self, tile: Tile) -> Work | None:
        pieces = pieces_of(self._spans, tile)
        merges = int((pieces[:, TO_MERGE] >= 0).sum())
        return Work(self.mirror.card.upload(pieces), merges) if len(pieces) else None


class FixedFeed(Feed):
    """Takes any batch of short spans up to its size, at addresses that never change."""

    def __init__(self, mirror: Mirror, size: int) -> None:
        self.mirror = mirror
        self._no_tokens = np.zeros((size, WINDOW + 2 * len(mirror.block_tables)), np.int64)
        self._no_tokens[:, ROW] = -1
        self.tokens = mirror.card.upload(self._no_tokens)
        self.outputs = self.tokens[:, OUTPUT]
        self._work = {}

    def load(self, batch: Batch) -> None:
        table, spans = _tabulate(batch)
        self.mirror.card.fill(self.tokens, np.concatenate([table, self._no_tokens[len(table) :]]))
        for tile, work in self._work.items():
            if work:
                pieces = pieces_of(spans, tile)
                padding = _no_pieces(len(work.pieces) - len(pieces))
                self.mirror.card.fill(work.pieces, np.concatenate([pieces, padding]))

    def _plan(self, tile: Tile) -> Work | None:
        """Only the run before the graph is recorded gets here."""
        if not tile.for_short_spans:
            return None
        size = len(self.tokens)
        pieces = self.mirror.card.upload(_no_pieces(size + tile.enough_pieces))
        return Work(pieces, min(size, tile.enough_pieces))


def _no_pieces(count: int) -> Integers:
    pieces = np.zeros((count, PIECE_FIELDS), np.int64)
    pieces[:, TO_MERGE] = -1
    return pieces


def _tabulate(batch: Batch) -> tuple[Integers, SpanColumns]:
    spans = Spans.of(batch.spans)
    rows, starts, lengths = np.array([spans.rows, spans.starts, spans.lengths], np.int64)
    first_tokens = lengths.cumsum() - lengths
    kinds: Iterable[tuple[tuple[Retention, ...], float]] = [
        (spans.retentions[0], spans.stretches[0])
    ]
    if any(each.count(each[0]) < len(each) for each in (spans.retentions, spans.stretches)):
        kinds = zip(spans.retentions, spans.stretches, strict=True)
    settings = np.array([_settings(*kind) for kind in kinds])

    by_span = np.zeros((len(rows), SINK_SHIFT + settings.shape[1] - 1), np.int64)
    by_span[:, POSITION], by_span[:, ROW] = starts - first_tokens, rows
    by_span[:, SINK_SHIFT:] = settings[:, 1:]
    table = by_span.repeat(lengths, 0)
    table[:, ID] = batch.token_ids
    table[:, POSITION] += np.arange(len(table))
    table[:, SINK_SHIFT] = np.minimum(table[:, SINK_SHIFT] - table[:, POSITION], 0)
    table[: len(batch.outputs), OUTPUT] = batch.outputs
    reaches = np.full(len(rows), settings[:, 0])
    return table, SpanColumns(first_tokens, starts, lengths, reaches)


@lru_cache(1024)
def _settings(retentions: tuple[Retention, ...], stretch: float) -> Integers:
    """A span's reach, the furthest that it stands from the sinks, and its columns after that."""
    reach = max(keep.keys_seen(_FAR) for keep in retentions)
    furthest = min(keep.keys_seen(_FAR) - 1 if keep.sinks else _FAR for keep in retentions)
    log_stretch = np.log(np.float64(stretch)).view(np.int64)
    return np.array([reach, furthest, log_stretch, *chain(*retentions)], np.int64)
