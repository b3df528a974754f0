"""Runs step plans on a model. It owns the KV tensors, but never decides who uses a block."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from torch import Tensor

from headrace.execution.sampler import Sampler
from headrace.models.blueprint import Model
from headrace.models.shape import ModelShape
from headrace.ops.interface import Backend, Batch, Span
from headrace.step import Retention, StepPlan, StepResult, table_entry


class Runner(Protocol):
    def launch(self, plan: StepPlan) -> Future[StepResult]:
        """Starts a step. A device may still be working on it when this returns."""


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

    def launch(self, plan: StepPlan) -> Future[StepResult]:
        for arrival in plan.arrivals:
            self._sampler.admit(arrival)
        logits = self.logits(plan)
        rows = [chunk.row for chunk in plan.chunks if chunk.samples]
        result = StepResult(self._sampler.sample(logits[: len(rows)], rows))
        first = len(rows)
        for chunk in plan.chunks:
            if extra := len(chunk.scores) + len(chunk.drafts):
                own, first = logits[first : first + extra], first + extra
                if chunk.scores:
                    result.scores[chunk.row] = self._sampler.score(own, chunk.row, chunk.scores)
                else:
                    sample = result.samples[chunk.row]
                    after = self._sampler.follow_drafts(own, chunk.row, sample, chunk.drafts)
                    result.after_drafts[chunk.row] = after
        pending: Future[StepResult] = Future()
        pending.set_result(result)
        return pending

    def logits(self, plan: StepPlan) -> Tensor:
        """One forward pass. A row for each chunk that samples, then for scores and drafts."""
        self._settings.update((new.row, (new.retentions, new.stretch)) for new in plan.arrivals)
        token_ids: list[int] = []
        spans, sampled, extra = [], [], list[int]()
        for row, start, tokens, new_blocks, samples, scores, drafts in plan.chunks:
            for group, blocks in new_blocks:
                table = self._block_tables[group, row]
                for index, block in blocks:
                    table[table_entry(index, len(table))] = block
            spans.append(Span(row, start, len(tokens) + len(drafts), *self._settings[row]))
            extra += range(len(token_ids), len(token_ids) + len(scores))
            token_ids += tokens
            if samples:
                sampled.append(len(token_ids) - 1)
            extra += range(len(token_ids), len(token_ids) + len(drafts))
            token_ids += drafts
        return self._forward(Batch(token_ids, spans, self._block_tables, sampled + extra))
