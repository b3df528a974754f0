"""Chooses each sequence's next token from its logits."""

import hashlib
import struct
from collections.abc import Sequence

from torch import Tensor

from headrace.execution.logits_processors import processors_for
from headrace.ops.interface import Backend, Draw
from headrace.step import Arrival, RankedToken, Sample, SamplingSpec

_GREEDY = Draw()
# JSON has no -inf.
_LOWEST_LOGPROB = -9999.0


def uniform(seed: int, index: int, position: int) -> float:
    """A random number in [0, 1) that depends on nothing else, so that a seed repeats anywhere."""
    key = struct.pack("<3Q", seed % 2**64, index, position)
    bits = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
    return (bits >> 11) / 2**53


def draw_for(spec: SamplingSpec, position: int) -> Draw:
    if spec.temperature == 0:
        return _GREEDY
    chance = uniform(spec.seed, spec.index, position)
    return Draw(spec.temperature, spec.top_k, spec.top_p, spec.min_p, chance)


class _SequenceState:
    def __init__(self, arrival: Arrival) -> None:
        self.spec = arrival.sampling
        self.position = len(arrival.prompt)
        self.processors = processors_for(arrival.sampling, arrival.prompt)

    def accept(self, token_id: int) -> None:
        self.position += 1
        for processor in self.processors:
            processor.accept(token_id)


class Sampler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._states: dict[int, _SequenceState] = {}

    def admit(self, arrival: Arrival) -> None:
        self._states[arrival.row] = _SequenceState(arrival)

    def sample(self, logits: Tensor, rows: Sequence[int]) -> dict[int, Sample | None]:
        """Samples for the sequences in `rows`, one for each row of `logits`, which it alters."""
        states = [self._states[row] for row in rows]
        # Taken first: log probabilities are the model's own, before any penalty or filter.
        wanted = [i for i, state in enumerate(states) if state.spec.logprobs is not None]
        logprobs = {}
        if wanted:
            logprobs = dict(zip(wanted, self._backend.log_softmax(logits, wanted), strict=True))
        for i, state in enumerate(states):
            for processor in state.processors:
                processor.apply(logits[i])
        token_ids = self._backend.sample(
            logits, [draw_for(state.spec, state.position) for state in states]
        )

        result: dict[int, Sample | None] = {}
        for i, (row, state, token_id) in enumerate(zip(rows, states, token_ids, strict=True)):
            if token_id < 0:
                result[row] = None
                continue
            state.accept(token_id)
            count = state.spec.logprobs
            ranked = () if count is None else _rank(logprobs[i], token_id, count)
            result[row] = Sample(token_id, ranked)
        return result

    def follow_drafts(
        self, logits: Tensor, row: int, latest: Sample | None, drafts: Sequence[int]
    ) -> list[Sample | None]:
        """Samples on for as long as each draft is the very token that was sampled in its place."""
        samples = []
        for index, draft in enumerate(drafts):
            if latest is None or latest.token_id != draft:
                break
            latest = self.sample(logits[index : index + 1], [row])[row]
            samples.append(latest)
        return samples

    def score(self, logits: Tensor, row: int, token_ids: Sequence[int]) -> list[Sample]:
        """The log probability of each given token, under the row of `logits` before it."""
        count = self._states[row].spec.prompt_logprobs or 0
        return [
            Sample(token, _rank(self._backend.log_softmax(logits, [i])[0], token, count))
            for i, token in enumerate(token_ids)
        ]


def _rank(logprobs: Tensor, chosen: int, count: int) -> tuple[RankedToken, ...]:
    # In numpy, since torch would wake its own threads for a row of this length.
    row = logprobs.numpy()
    ranks = {chosen: int((row > row[chosen]).sum()) + 1}
    if count:
        for rank, token_id in enumerate(logprobs.topk(min(count, len(row))).indices.tolist(), 1):
            ranks.setdefault(token_id, rank)
    return tuple(
        RankedToken(token_id, max(_LOWEST_LOGPROB, float(row[token_id])), rank)
        for token_id, rank in ranks.items()
    )
