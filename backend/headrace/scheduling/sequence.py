from array import array
from dataclasses import dataclass, field

from headrace.scheduling.holding import Holding
from headrace.step import Arrival, Chunk, NewBlocks, SamplingSpec


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and a count of those computed. There is no prefill or decode phase, only the gap."""

    # Four bytes a token; a list would take ten times that. The last may be `step.awaited`.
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
    # The length at which it is sure to end, if there is one.
    limit: int | None = None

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
    # The first position that lacks a block in some group.
    room: int = 0
    # Whether it may have blocks that the runner has yet to be told.
    grown: bool = False
    # Tokens that it found in the cache when it was first admitted.
    cached: int = 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def ready(self) -> int:
        """How much of the gap could go into one chunk."""
        end = min(len(self.tokens), self.room)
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
        self.grown = False
        return [
            NewBlocks(group, blocks)
            for group, holding in enumerate(self.holdings)
            if (blocks := holding.take_unsent())
        ]

    def next_chunk(self, length: int) -> Chunk:
        assert self.row is not None
        tokens, start = self.tokens, self.computed
        end = start + length
        new_blocks = self.take_new_blocks() if self.grown else ()
        chunk = Chunk(self.row, start, tokens[start:end], new_blocks, end == len(tokens))
        if self.unscored and self.scores_next:
            return chunk._replace(scores=tokens[start + 1 : min(end, self.unscored.stop) + 1])
        return chunk

    def receive(self, token_id: int) -> None:
        """Takes the token that was sampled for it."""
        if self.tokens[-1] < 0:
            self.tokens[-1] = token_id
        else:
            self.tokens.append(token_id)
