"""The blocks that one sequence holds of a recurrent state, and where it leaves snapshots.

A block has the state from before its first token. The next block normally takes the same place, so
a sequence holds one. A new place is taken only to leave a snapshot behind, or for a draft.
"""

from collections.abc import Iterable, Sequence

from headrace.scheduling.block_pool import BlockPool
from headrace.scheduling.holding import HashOf, Holding
from headrace.step import BLOCK_TOKENS, Retention, blocks_for

# Snapshots lie so far before a prompt's end, and then ever four times as far. So a prompt that
# parts from an earlier one repeats at most three times what that one had left, or so many tokens.
_NEAREST, _GROWTH = 256, 4


def snapshot_positions(length: int) -> list[int]:
    """For any prompt, whatever is in it."""
    positions, distance = [length - 1], _NEAREST
    while distance < length:
        positions.append(length - distance)
        distance *= _GROWTH
    return positions


class StateHolding(Holding):
    def __init__(self, pool: BlockPool, retention: Retention, most_blocks: int) -> None:
        super().__init__(pool, retention, most_blocks)
        # Indices whose blocks are to be snapshots, and are not published yet.
        self._wanted: set[int] = set()
        # That of the snapshot that it began with, which others may be reading.
        self._found = -1

    def want_snapshots(self, positions: Iterable[int]) -> None:
        indices = (position // BLOCK_TOKENS for position in positions)
        self._wanted |= {index for index in indices if index > self._end}

    def start_with(self, computed: int, found: Sequence[int]) -> None:
        super().start_with(computed, found)
        self._found = self._end - 1

    def lacks(self, computed: int, tokens: int, drafts: int = 0) -> int:
        """Snapshots do not count, since they are left only where there is room."""
        indices = self._indices_to_add(computed, tokens)
        firm, first = blocks_for(tokens - drafts), self._found + 1 if self.blocks else indices.start
        return sum(index >= firm or index == first for index in indices)

    def grow(self, computed: int, tokens: int, drafts: int = 0) -> None:
        indices, firm = self._indices_to_add(computed, tokens), blocks_for(tokens - drafts)
        spare = self.pool.free - self.lacks(computed, tokens, drafts)
        for index in indices:
            # A draft may be refused, and then the block before it is needed again.
            must_move = index >= firm or index - 1 == self._found
            leaves_snapshot = not must_move and index - 1 in self._wanted and spare > 0
            if must_move or leaves_snapshot:
                spare -= leaves_snapshot
                self._add(index, *self.pool.allocate(1))
            else:
                self._wanted.discard(index - 1)
                self.pool.share([self.blocks[index - 1]])
                self._add(index, self.blocks[index - 1])
        # Others can use a snapshot only once the sequence has somewhere else to go on.
        if indices and indices[-1] in self._wanted and spare > 0:
            self._add(self._end, *self.pool.allocate(1))

    def publish(self, since: int, computed: int, hash_of: HashOf) -> None:
        for index in [each for each in self._wanted if each * BLOCK_TOKENS < computed]:
            if index + 1 in self.blocks:
                self._wanted.remove(index)
                self._publish(index, hash_of)

    def release(self, computed: int, hash_of: HashOf) -> None:
        """Its last block is a snapshot too, unless a launched step may have moved it on."""
        index = (computed - 1) // BLOCK_TOKENS
        if index > 0 and index != self._found and self.blocks[index] != self.blocks.get(index + 1):
            self._publish(index, hash_of)
        super().release(computed, hash_of)

    def _publish(self, index: int, hash_of: HashOf) -> None:
        if written := hash_of(index - 1):
            self.pool.publish(self.blocks[index], written)
