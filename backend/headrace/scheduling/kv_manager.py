"""Gives sequences their blocks, reusing those that already hold the same prefix."""

import hashlib
from array import array
from collections.abc import Iterable

from headrace.scheduling.block_pool import BlockPool
from headrace.scheduling.sequence import Sequence
from headrace.step import BLOCK_TOKENS, blocks_for


class KvManager:
    def __init__(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence without blocks room for all its tokens, or changes nothing.

        Taking it all at once means that a prompt, once started, never stalls for a block.
        """
        found, _ = self._cached_prefix(sequence)
        blocks = self.pool.acquire(found, blocks_for(len(sequence.tokens)) - len(found))
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.computed = len(found) * BLOCK_TOKENS
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for the tokens appended since, or changes nothing."""
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if missing == 0:
            return True
        blocks = self.pool.acquire((), missing)
        sequence.blocks += blocks or ()
        return blocks is not None

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Records tokens as written. Only now can others find the blocks that they filled."""
        first = sequence.computed // BLOCK_TOKENS
        sequence.computed += tokens
        for index in range(first, sequence.computed // BLOCK_TOKENS):
            if block_hash := _block_hash(sequence, index):
                self.pool.publish(sequence.blocks[index], block_hash)

    def release(self, sequence: Sequence) -> None:
        # Last block first: the start of a prefix is the part most worth keeping.
        self.pool.release(reversed(sequence.blocks))
        sequence.blocks = []
        sequence.computed = sequence.blocks_sent = 0

    def about_to_hit(self, sequence: Sequence, writers: Iterable[Sequence]) -> bool:
        """Whether one of `writers` has yet to write the first block that this sequence lacks."""
        found, missed = self._cached_prefix(sequence)
        index = len(found)
        return missed is not None and any(
            writer.computed < (index + 1) * BLOCK_TOKENS and _block_hash(writer, index) == missed
            for writer in writers
        )

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], bytes | None]:
        """The cached blocks that start a sequence, and the hash of the first that is not."""
        found: list[int] = []
        # One token short, since the last token must be computed to give logits.
        for index in range((len(sequence.tokens) - 1) // BLOCK_TOKENS):
            block_hash = _block_hash(sequence, index)
            block = self.pool.find(block_hash) if block_hash else None
            if block is None:
                return found, block_hash
            found.append(block)
        return found, None


def _block_hash(sequence: Sequence, index: int) -> bytes | None:
    """Covers every token up to the block's end. None if the block is not full or not shared."""
    if sequence.cache_salt is None or (index + 1) * BLOCK_TOKENS > len(sequence.tokens):
        return None
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * BLOCK_TOKENS
        parent = hashes[-1] if hashes else hashlib.sha256(sequence.cache_salt).digest()
        tokens = array("i", sequence.tokens[start : start + BLOCK_TOKENS])
        # A collision would serve one user another's prompt, so the hash is a strong one.
        hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
    return hashes[index]
