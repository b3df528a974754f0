"""Chooses each sequence's next token from its logits, where the logits are."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from torch import Tensor

from headrace.errors import EngineError
from headrace.execution.draws import Draws
from headrace.execution.logits_processors import Guide, LogitsProcessor, processors_for
from headrace.ops.backend import Backend
from headrace.ops.sampling import Edits, TopLogprobs
from headrace.step import Arrival, RankedToken, Sample, SamplingSpec

# JSON has no -inf.
_LOWEST_LOGPROB = -9999.0

Samples = list[Sample | None]


class Sampling:
    """Tokens that are being chosen."""

    def __init__(self, token_ids: Tensor, read: Callable[[], Samples]) -> None:
        # Where the back end computes, for the next step to take from there.
        self.token_ids = token_ids
        self._read: Callable[[], Samples] | None = read
        self._samples: Samples | None = None

    def settle(self) -> None:
        """Waits for them. That happens once, even if it fails, since processors learn from it."""
        if read := self._read:
            self._read = None
            self._samples = read()

    def result(self) -> Samples:
        self.settle()
        if self._samples is None:
            raise EngineError("its tokens could not be read")
        return self._samples


class Sampler:
    def __init__(self, backend: Backend, rows: int) -> None:
        self._backend = backend
        self._draws = Draws(rows)
        self._specs = [SamplingSpec()] * rows
        self._processors: list[list[LogitsProcessor]] = [[]] * rows
        # The rows that need more than a draw.
        self._special: set[int] = set()
        self.latest: Sampling | None = None
        # Rises with each row's work on the host, which together may take long.
        self.progress = 0

    def admit(self, arrival: Arrival, guide: Guide | None = None) -> None:
        row, spec = arrival.row, arrival.sampling
        self._draws.admit(row, spec)
        self._specs[row], self._processors[row] = spec, processors_for(spec, arrival.prompt, guide)
        self.progress += 1
        self._special.discard(row)
        if self._processors[row] or spec.logprobs is not None:
            self._special.add(row)

    def sample(self, logits: Tensor, rows: Sequence[int], positions: Sequence[int]) -> Sampling:
        """Starts on a token for each row of `logits`, which it alters; `rows` says whose."""
        backend = self._backend
        special = [(i, row) for i, row in enumerate(rows) if row in self._special]
        counts = {i: n for i, row in special if (n := self._specs[row].logprobs) is not None}
        # Taken first: log probabilities are the model's own, before any penalty or filter.
        logprobs = backend.log_softmax(logits, list(counts)) if counts else None
        if processors := {i: own for i, row in special if (own := self._processors[row])}:
            self._edit(logits, processors)
        token_ids = backend.sample(logits, self._draws.at(rows, positions))
        arrived = backend.device.download(token_ids)
        rankings: Callable[[], list[TopLogprobs]] = list
        if logprobs is not None:
            chosen = token_ids[backend.device.upload(np.array(list(counts)))]
            rankings = backend.rank(logprobs, chosen, list(counts.values()))

        def read() -> Samples:
            ids = arrived().tolist()
            samples = list(map(_bare, ids))
            for i, ranking in zip(counts, rankings(), strict=True):
                samples[i] = samples[i] and _ranked(ids[i], ranking)
            for i, own in processors.items():
                for processor in own if samples[i] else ():
                    processor.accept(ids[i])
                self.progress += 1
            return samples

        self.latest = Sampling(token_ids, read)
        return self.latest

    def follow_drafts(
        self, logits: Tensor, row: int, position: int, drafts: Sequence[int]
    ) -> Callable[[Sample | None], Samples]:
        """The function takes the sample at `position`, and gives those after it.

        They go on for as long as each draft is the very token that was sampled in its place.
        """
        positions, all_at_once = range(position + 1, position + 1 + len(drafts)), None
        # A device is dear to wait for; but processors must learn each token before the next.
        if self._backend.queues_work and not self._processors[row]:
            all_at_once = self.sample(logits, [row] * len(drafts), positions)

        def after(latest: Sample | None) -> Samples:
            samples = []
            for i, draft in enumerate(drafts):
                if latest is None or latest.token_id != draft:
                    break
                if all_at_once:
                    latest = all_at_once.result()[i]
                else:
                    [latest] = self.sample(logits[i : i + 1], [row], positions[i : i + 1]).result()
                samples.append(latest)
            return samples

        return after

    def score(
        self, logits: Tensor, row: int, token_ids: Sequence[int]
    ) -> Callable[[], list[Sample]]:
        """Starts on the log probability of each given token, under the row of logits before it."""
        backend, count = self._backend, self._specs[row].prompt_logprobs or 0
        logprobs = backend.log_softmax(logits, range(len(token_ids)))
        ids = backend.device.upload(np.array(token_ids))
        rankings = backend.rank(logprobs, ids, [count] * len(token_ids))
        return lambda: list(map(_ranked, token_ids, rankings()))

    def _edit(self, logits: Tensor, processors: dict[int, list[LogitsProcessor]]) -> None:
        # Processors must know the tokens before. A device has this step's layers to work on while
        # the host waits for those and thinks.
        if self.latest:
            self.latest.settle()
        edits = Edits()
        for i, own in processors.items():
            for processor in own:
                processor.edit(edits, i)
            self.progress += 1
        self._backend.edit(logits, edits)


@cache
def _bare(token_id: int) -> Sample | None:
    return Sample(token_id) if token_id >= 0 else None


def _ranked(token_id: int, ranking: TopLogprobs) -> Sample:
    entries = {token_id: (ranking.logprob, ranking.rank)}
    for rank, (other, logprob) in enumerate(zip(ranking.top, ranking.top_logprobs, strict=True), 1):
        entries.setdefault(other, (logprob, rank))
    ranked = (
        RankedToken(token, max(_LOWEST_LOGPROB, logprob), rank)
        for token, (logprob, rank) in entries.items()
    )
    return Sample(token_id, tuple(ranked))
