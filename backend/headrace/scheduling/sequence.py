from dataclasses import dataclass, field

from headrace.step import SamplingSpec


@dataclass(eq=False)
class Sequence:
    """Tokens, and a count of those computed. There is no prefill or decode phase, only the gap."""

    tokens: list[int]
    sampling: SamplingSpec = field(default_factory=SamplingSpec)
    # Only sequences with the same salt share cached blocks. None shares with nobody.
    cache_salt: bytes | None = b""

    # Tokens whose keys and values are in the cache.
    computed: int = 0
    # Its row in the runner's tables, from its first step to its end.
    row: int | None = None
    blocks: list[int] = field(default_factory=list)
    # How many of `blocks` the runner has been told.
    blocks_sent: int = 0
    # One chained hash for each full block of tokens, worked out on demand.
    block_hashes: list[bytes] = field(default_factory=list)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed
