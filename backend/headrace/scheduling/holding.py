"""The blocks that one sequence holds in one cache group."""

from collections import deque
from collections.abc import Sequence

from headrace.scheduling.block_pool import BlockPool
from headrace.step import BLOCK_TOKENS, Retention, blocks_for


class Holding:
    """A run of consecutive blocks, and block 0 as well if the sinks are in it."""

    def __init__(self, pool: BlockPool, retention: Retention, most_blocks: int) -> None:
        self.pool = pool
        self.retention = retention
        self._most_blocks = most_blocks
        # By index in the sequence.
        self.blocks: dict[int, int] = {}
        self._sliding: deque[int] = deque()
        self._end = 0
        # Those that the runner has yet to be told.
        self._unsent: list[int] = []

    @property
    def end(self) -> int:
        """The first position that has no block."""
        return self._end * BLOCK_TOKENS

    def needed_before(self, computed: int) -> list[int]:
        """The indices of the blocks that the token after `computed` ones reads."""
        sinks = [0] if self.retention.sinks and computed else []
        return [*sinks, *range(self.first_sliding(computed), blocks_for(computed))]

    def first_sliding(self, computed: int) -> int:
        return max(self.retention.first_in_window(computed) // BLOCK_TOKENS, self._pinned)

    def lacks(self, computed: int, tokens: int) -> int:
        """Blocks to add: for all the tokens, or as far ahead as a windowed sequence holds."""
        furthest = self._most_blocks
        if self.retention.window:
            furthest += self.first_sliding(computed) - self._pinned
        return max(0, min(blocks_for(tokens), furthest) - max(self._end, blocks_for(computed)))

    def start_with(self, computed: int, found: Sequence[int]) -> None:
        """Takes over the cached blocks at `needed_before(computed)`."""
        self.pool.share(found)
        for index, block in zip(self.needed_before(computed), found, strict=True):
            self._add(index, block)
        self._end = blocks_for(computed)  # a window of one token needs none of the last block

    def grow(self, count: int) -> None:
        for block in self.pool.allocate(count):
            self._add(self._end, block)

    def slide(self, computed: int) -> None:
        """Gives back the blocks that have fallen behind the window."""
        first = self.first_sliding(computed)
        while self._sliding and self._sliding[0] < first:
            self.pool.release([self.blocks.pop(self._sliding.popleft())])

    def release(self) -> None:
        # Last block first: the start of a prefix is the part most worth keeping.
        self.pool.release(reversed(self.blocks.values()))

    def take_unsent(self) -> list[int]:
        unsent, self._unsent = self._unsent, []
        return unsent

    @property
    def _pinned(self) -> int:
        return 1 if self.retention.sinks else 0

    def _add(self, index: int, block: int) -> None:
        self.blocks[index] = block
        self._unsent.append(index)
        self._end = index + 1
        if self.retention.window and index >= self._pinned:
            self._sliding.append(index)
