"""The blocks that one sequence holds in one cache group."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from headrace.scheduling.block_pool import BlockPool
from headrace.step import BLOCK_TOKENS, Retention, blocks_for

# From a block's index in the sequence to its hash, if it has one.
HashOf = Callable[[int], bytes | None]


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

    def lacks(self, computed: int, tokens: int, drafts: int = 0) -> int:
        """Free blocks that `grow` needs. The last `drafts` of the tokens may yet be dropped."""
        return len(self._indices_to_add(computed, tokens))

    def want_snapshots(self, positions: Iterable[int]) -> None:
        """Only a recurrent state needs them."""

    def start_with(self, computed: int, found: Sequence[int]) -> None:
        """Takes over the cached blocks at `needed_before(computed)`."""
        self.pool.share(found)
        for index, block in zip(self.needed_before(computed), found, strict=True):
            self._add(index, block)
        self._end = blocks_for(computed)  # a window of one token needs none of the last block

    def grow(self, computed: int, tokens: int, drafts: int = 0) -> None:
        for block in self.pool.allocate(self.lacks(computed, tokens)):
            self._add(self._end, block)

    def publish(self, since: int, computed: int, hash_of: HashOf) -> None:
        for index in range(since // BLOCK_TOKENS, computed // BLOCK_TOKENS):
            if written := hash_of(index):
                self.pool.publish(self.blocks[index], written)

    def slide(self, computed: int) -> None:
        """Gives back the blocks that have fallen behind the window."""
        first = self.first_sliding(computed)
        while self._sliding and self._sliding[0] < first:
            self.pool.release([self.blocks.pop(self._sliding.popleft())])

    def release(self, computed: int, hash_of: HashOf) -> None:
        # Last block first: the start of a prefix is the part most worth keeping.
        self.pool.release(reversed(self.blocks.values()))

    def take_unsent(self) -> list[int]:
        unsent, self._unsent = self._unsent, []
        return unsent

    @property
    def _pinned(self) -> int:
        return 1 if self.retention.sinks else 0

    def _indices_to_add(self, computed: int, tokens: int) -> range:
        """For all the tokens, or as far ahead as a windowed sequence holds."""
        furthest = self._most_blocks
        if self.retention.window:
            furthest += self.first_sliding(computed) - self._pinned
        return range(max(self._end, blocks_for(computed)), min(blocks_for(tokens), furthest))

    def _add(self, index: int, block: int) -> None:
        self.blocks[index] = block
        self._unsent.append(index)
        self._end = index + 1
        if self.retention.window and index >= self._pinned:
            self._sliding.append(index)
