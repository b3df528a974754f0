"""The plain data through which scheduling and execution meet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class SamplingSpec:
    """How one sequence's tokens are chosen, with defaults filled in and words turned into ids."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    # Which of a request's sequences this is; each draws its own numbers from the one seed.
    index: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_phrases: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None


class Arrival(NamedTuple):
    """A sequence takes a row of the runner's tables, and keeps it until it ends."""

    row: int
    prompt: list[int]
    sampling: SamplingSpec


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence to compute, from position `start`."""

    row: int
    start: int
    token_ids: list[int]
    # Entries for the row's block table, from index `first_new_block`.
    first_new_block: int
    new_blocks: list[int]
    # True when the chunk reaches the sequence's last token, so that the next one is due.
    samples: bool


@dataclass
class StepPlan:
    arrivals: list[Arrival] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class RankedToken(NamedTuple):
    token_id: int
    logprob: float
    rank: int


class Sample(NamedTuple):
    token_id: int
    # If asked for: the chosen token first, then the likeliest others.
    logprobs: tuple[RankedToken, ...] = ()


# By row, for each chunk that samples. None where the logits left no token to choose.
StepResult = dict[int, Sample | None]
