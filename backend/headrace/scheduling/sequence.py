from array import array
from dataclasses import dataclass, field

from headrace.scheduling.holding import Holding
from headrace.step import Arrival, Chunk, NewBlocks, SamplingSpec


@dataclass(eq=False)
class Sequence:
    """Tokens, and a count of those computed. There is no prefill or decode phase, only the gap."""

    # Four bytes a token; a list would take ten times that.
    tokens: "array[int]"
    sampling: SamplingSpec = field(default_factory=SamplingSpec)
    # Only sequences with the same salt share cached blocks. None shares with nobody.
    cache_salt: bytes | None = b""
    # Whether it may outgrow max_model_len, keeping only the sinks and its newest tokens.
    rolls: bool = False
    # How much dynamic NTK slows its rotations. Fixed for its life, since its keys depend on it.
    stretch: float = 1.0
    # The positions whose logits have yet to score the prompt token after them.
    unscored: range = range(0)

    # Tokens that have been through the model.
    computed: int = 0
    # Its row in the runner's tables, from its admission to its end.
    row: int | None = None
    # One for each cache group while it runs; none while it waits.
    holdings: list[Holding] = field(default_factory=list)
    # One chained hash for each full block of tokens, worked out on demand.
    block_hashes: list[bytes] = field(default_factory=list)
    # Each group's free blocks when it last failed to get in.
    refused_at: list[int] | None = None

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def ready(self) -> int:
        """How much of the gap could go into one chunk."""
        end = min(len(self.tokens), *[holding.end for holding in self.holdings])
        if self.unscored and self.computed < self.unscored.start:
            end = min(end, self.unscored.start)  # a chunk scores from its start, or not at all
        return end - self.computed

    @property
    def scores_next(self) -> bool:
        return self.computed in self.unscored

    def arrival(self) -> Arrival:
        assert self.row is not None
        retentions = tuple(holding.retention for holding in self.holdings)
        return Arrival(self.row, self.tokens[:], self.sampling, retentions, self.stretch)

    def take_new_blocks(self) -> list[NewBlocks]:
        return [
            NewBlocks(group, blocks)
            for group, holding in enumerate(self.holdings)
            if (blocks := holding.take_unsent())
        ]

    def next_chunk(self, length: int) -> Chunk:
        assert self.row is not None
        start, end = self.computed, self.computed + length
        new_blocks = self.take_new_blocks()
        last_scored = min(end, self.unscored.stop)
        scores = self.tokens[start + 1 : last_scored + 1].tolist() if self.scores_next else []
        samples = end == len(self.tokens)
        return Chunk(self.row, start, self.tokens[start:end].tolist(), new_blocks, samples, scores)
