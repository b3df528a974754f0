"""Gives sequences their blocks in every cache group, reusing those that hold the same prefix."""

from collections.abc import Iterable
from functools import partial

from headrace.scheduling.block_pool import BlockPool
from headrace.scheduling.cache_layout import CacheLayout
from headrace.scheduling.holding import Holding
from headrace.scheduling.prefix_index import block_hash, cached_tokens
from headrace.scheduling.sequence import Sequence
from headrace.scheduling.state_holding import StateHolding, snapshot_positions
from headrace.step import BLOCK_TOKENS


class KvManager:
    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.pools = [BlockPool(group.blocks, group.snapshots) for group in layout.groups]
        self._has_windows = any(group.window for group in layout.groups)
        self._has_states = any(group.recurrent for group in layout.groups)
        # A snapshot is made as the token after it opens the next block.
        self.lag = int(self._has_states)
        self._rolling: set[Sequence] = set()
        # Each rolling sequence reserves the most it can hold, so that all can go on together.
        shares = zip(self.pools, layout.most_blocks(rolls=True), strict=True)
        self._most_rolling = min(pool.size // most for pool, most in shares)

    @property
    def free_blocks(self) -> list[int]:
        return [pool.free for pool in self.pools]

    def open(self, sequence: Sequence) -> None:
        """Starts a sequence with no blocks, no hit and no reservation."""
        sequence.holdings = self._empty_holdings(sequence)

    def can_reserve(self, sequence: Sequence) -> bool:
        return not sequence.rolls or len(self._rolling) < self._most_rolling

    def admit(self, sequence: Sequence) -> bool:
        """Starts a sequence after its cached prefix, with room for the rest; or changes nothing.

        Where a group keeps everything it takes all that room now, so a prompt does not stall.
        """
        free, refused_at = self.free_blocks, sequence.refused_at
        # The search below walks the whole prompt, so it waits until there is more to be had.
        if refused_at and all(now <= then for now, then in zip(free, refused_at, strict=True)):
            return False
        holdings = self._empty_holdings(sequence)
        hit = cached_tokens(sequence, holdings)
        found = [self._find(sequence, holding, hit) for holding in holdings]
        for holding, blocks in zip(holdings, found, strict=True):
            if holding.lacks(hit, len(sequence.tokens)) > holding.pool.free_after_sharing(blocks):
                sequence.refused_at = free
                return False
        for holding, blocks in zip(holdings, found, strict=True):
            holding.start_with(hit, blocks)
        sequence.holdings, sequence.computed, sequence.refused_at = holdings, hit, None
        if self._has_states and sequence.cache_salt is not None:
            self._plan_snapshots(sequence)
        if sequence.rolls:
            self._rolling.add(sequence)
        return self.grow(sequence)

    def grow(self, sequence: Sequence, extra: int = 0, drafts: int = 0) -> bool:
        """Makes room for its tokens and `extra` more, or changes nothing. `drafts` come last."""
        wanted = sequence.computed, len(sequence.tokens) + extra, drafts
        short = [holding for holding in sequence.holdings if holding.end < wanted[1]]
        if any(holding.lacks(*wanted) > holding.pool.free for holding in short):
            return False
        for holding in short:
            holding.grow(*wanted)
        sequence.room, sequence.grown = min([holding.end for holding in sequence.holdings]), True
        return True

    def lend(self, sequence: Sequence, drafts: int) -> bool:
        """Makes room for drafts behind the sequence's tokens, if that takes nothing from anyone."""
        end = len(sequence.tokens) + drafts
        if not sequence.rolls and end >= self.layout.max_model_len:
            return False
        return self.grow(sequence, drafts, drafts) and end <= sequence.room

    def advance(self, chunks: Iterable[tuple[Sequence | None, int]]) -> None:
        """Records so many tokens of each as written. Only now can others find the blocks."""
        for sequence, tokens in chunks:
            if sequence:
                sequence.computed += tokens
                filled = sequence.computed % BLOCK_TOKENS < tokens
                if filled or sequence.rolls or self._has_windows:
                    self._publish_and_slide(sequence, sequence.computed - tokens)

    def release(self, sequence: Sequence) -> None:
        for holding in sequence.holdings:
            holding.release(sequence.computed, partial(block_hash, sequence))
        sequence.holdings, sequence.computed, sequence.room = [], 0, 0
        self._rolling.discard(sequence)

    def forget_prefixes(self, of: Sequence | None = None) -> None:
        """One sequence's, or else everyone's."""
        for pool in self.pools:
            pool.unpublish(of.block_hashes if of else None)

    def has_rolled(self, sequence: Sequence) -> bool:
        return sequence.rolls and sequence.computed >= self.layout.max_model_len

    def _publish_and_slide(self, sequence: Sequence, since: int) -> None:
        hash_of = partial(block_hash, sequence)
        for holding in sequence.holdings:
            holding.publish(since, sequence.computed, hash_of)
            if holding.retention.window:
                holding.slide(sequence.computed)

    def _empty_holdings(self, sequence: Sequence) -> list[Holding]:
        layout, rolls = self.layout, sequence.rolls
        kinds = (StateHolding if group.recurrent else Holding for group in layout.groups)
        groups = zip(self.pools, layout.retentions(rolls), layout.most_blocks(rolls), strict=True)
        return [kind(*group) for kind, group in zip(kinds, groups, strict=True)]

    def _plan_snapshots(self, sequence: Sequence) -> None:
        """Also where it parts from the cached keys, since a third prompt may part there too."""
        groups = zip(self.layout.groups, sequence.holdings, strict=True)
        parting = cached_tokens(sequence, [held for group, held in groups if not group.recurrent])
        positions = [parting, *sequence.turn_ends, *snapshot_positions(len(sequence.tokens))]
        for holding in sequence.holdings:
            holding.want_snapshots(positions)

    def _find(self, sequence: Sequence, holding: Holding, hit: int) -> list[int]:
        hashes = sequence.block_hashes
        return [holding.pool.block_of(hashes[index]) for index in holding.needed_before(hit)]
