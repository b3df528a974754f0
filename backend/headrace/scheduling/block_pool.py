"""Reference-counted KV blocks, and the index that finds a written block by its hash."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, size: int, most_cached: int | None = None) -> None:
        """With `most_cached` free blocks that a prefix may hit, it touches no further memory."""
        self.size, self._most_cached = size, most_cached or size
        # Blocks are numbered as they are first needed, so a large pool's memory stays untouched.
        self._references: list[int] = []
        # Free blocks with nothing worth keeping. They are reused before any other.
        self._empty: list[int] = []
        # Free blocks that a prefix may yet hit, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references) - len(self._empty) - len(self._evictable)

    @property
    def free(self) -> int:
        return self.size - self.used

    def free_after_sharing(self, found: Sequence[int]) -> int:
        return self.free - sum(self._references[block] == 0 for block in found)

    def block_of(self, block_hash: bytes) -> int:
        return self._block_by_hash[block_hash]

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Makes a fully written block findable, unless one with the same hash is in use.

        One that is not in use gives way, since it would be evicted before the blocks that follow.
        """
        if self._block_by_hash.get(block_hash) in self._evictable:
            self.unpublish([block_hash])
        if self._block_by_hash.setdefault(block_hash, block) == block:
            self._hash_by_block[block] = block_hash

    def unpublish(self, block_hashes: Iterable[bytes] | None = None) -> None:
        """Those that it has of these, or else all."""
        for block_hash in list(self._block_by_hash) if block_hashes is None else block_hashes:
            if (block := self._block_by_hash.pop(block_hash, None)) is not None:
                del self._hash_by_block[block]
                if block in self._evictable:
                    del self._evictable[block]
                    self._empty.append(block)

    def share(self, found: Iterable[int]) -> None:
        for block in found:
            self._evictable.pop(block, None)
            self._references[block] += 1

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that so many are free."""
        blocks = [self._take_free() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        """Blocks released earlier are evicted earlier."""
        for block in blocks:
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def _take_free(self) -> int:
        if self._empty:
            return self._empty.pop()
        if len(self._references) < self.size and len(self._evictable) < self._most_cached:
            self._references.append(0)
            return len(self._references) - 1
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
