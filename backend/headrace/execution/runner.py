"""Runs step plans on a model. It owns the KV tensors, but never decides who uses a block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from headrace.execution.sampler import Sampler
from headrace.models.blueprint import Model
from headrace.models.shape import ModelShape
from headrace.ops.interface import Backend, Batch, Span
from headrace.step import NewBlocks, Retention, StepPlan, StepResult, table_entry


class Pending(NamedTuple):
    # Waits for the step.
    result: Callable[[], StepResult]


class Runner(Protocol):
    def launch(self, plan: StepPlan) -> Pending:
        """Starts a step. A device may still be working on it, and on the one before.

        Steps run in the order of their launch. One with drafts must be read before the next.
        """


class ModelRunner:
    def __init__(
        self,
        model: Model,
        shape: ModelShape,
        backend: Backend,
        *,
        layer_groups: Sequence[int],
        group_blocks: Sequence[int],
        table_shape: tuple[int, int],
        max_tokens: int,
        max_outputs: int,
    ) -> None:
        """`table_shape` is the rows and the width of each cache group's block table."""
        caches = [
            backend.kv_cache(group, group_blocks[group], shape.kv_heads, shape.head_dim)
            for group in layer_groups
        ]
        self._forward = model.compile(backend, caches, max_tokens, max_outputs)
        self._block_tables = np.zeros((len(group_blocks), *table_shape), np.int32)
        self._settings: dict[int, tuple[tuple[Retention, ...], float]] = {}
        self._sampler = Sampler(backend)

    def launch(self, plan: StepPlan) -> Pending:
        sampler, logits = self._sampler, self.logits(plan)
        for arrival in plan.arrivals:
            sampler.admit(arrival)
        due = [chunk for chunk in plan.chunks if chunk.samples]
        positions = [chunk.start + len(chunk.token_ids) for chunk in due]
        sampling = sampler.sample(logits[: len(due)], [chunk.row for chunk in due], positions)
        scores, drafted, first = {}, [], len(due)
        for chunk in [chunk for chunk in plan.chunks if chunk.scores or chunk.drafts]:
            own = logits[first : first + len(chunk.scores) + len(chunk.drafts)]
            first += len(own)
            if chunk.scores:
                scores[chunk.row] = sampler.score(own, chunk.row, chunk.scores)
            else:
                drafted.append((chunk, own))

        def result() -> StepResult:
            samples = sampling.result()
            after_drafts = {
                row: sampler.follow_drafts(own, row, start + len(tokens), samples[row], drafts)
                for (row, start, tokens, *_, drafts), own in drafted
            }
            return StepResult(samples, after_drafts, {row: read() for row, read in scores.items()})

        return Pending(result)

    def logits(self, plan: StepPlan) -> Tensor:
        """One forward pass. A row for each chunk that samples, then for scores and drafts."""
        settings = self._settings
        settings.update((new.row, (new.retentions, new.stretch)) for new in plan.arrivals)
        token_ids: list[int] = []
        spans, sampled, extra, changed = [], [], list[int](), list[int]()
        for row, start, tokens, new_blocks, samples, scores, drafts in plan.chunks:
            if new_blocks:
                changed += self._enter(row, new_blocks)
            if scores:
                extra += range(len(token_ids), len(token_ids) + len(scores))
            token_ids += tokens
            if samples:
                sampled.append(len(token_ids) - 1)
            if drafts:
                extra += range(len(token_ids), len(token_ids) + len(drafts))
                token_ids += drafts
            retentions, stretch = settings[row]
            spans.append(Span(row, start, len(tokens) + len(drafts), retentions, stretch))
        awaited = self._sampler.latest.token_ids if self._sampler.latest else None
        tables = self._block_tables
        return self._forward(Batch(token_ids, spans, tables, sampled + extra, changed, awaited))

    def _enter(self, row: int, new_blocks: Sequence[NewBlocks]) -> list[int]:
        """Writes blocks into the tables, and gives their flat indices."""
        _, rows, width = self._block_tables.shape
        entries = {
            (group * rows + row) * width + table_entry(index, width): block
            for group, blocks in new_blocks
            for index, block in blocks
        }
        flat = self._block_tables.ravel()
        for entry, block in entries.items():
            flat[entry] = block
        return list(entries)
