"""Runs step plans on a model. It owns the KV tensors, but never decides who uses a block."""

from concurrent.futures import Future
from typing import Protocol

import numpy as np
from torch import Tensor

from headrace.execution.sampler import Sampler
from headrace.models.decoder import Decoder
from headrace.ops.interface import Backend, Batch, Span
from headrace.step import StepPlan, StepResult, blocks_for


class Runner(Protocol):
    def launch(self, plan: StepPlan) -> Future[StepResult]:
        """Starts a step. A device may still be working on it when this returns."""


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        *,
        num_blocks: int,
        max_model_len: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
    ) -> None:
        shape = model.architecture
        caches = [
            backend.kv_cache(num_blocks, shape.kv_heads, shape.head_dim) for _ in model.layers
        ]
        self._forward = backend.compile(
            lambda ops: model.forward(ops, caches), max_num_batched_tokens, max_num_seqs
        )
        self._block_table = np.zeros((max_num_seqs, blocks_for(max_model_len)), np.int32)
        self._sampler = Sampler(backend)

    def launch(self, plan: StepPlan) -> Future[StepResult]:
        for arrival in plan.arrivals:
            self._sampler.admit(arrival)
        rows = [chunk.row for chunk in plan.chunks if chunk.samples]
        pending: Future[StepResult] = Future()
        pending.set_result(self._sampler.sample(self.logits(plan), rows))
        return pending

    def logits(self, plan: StepPlan) -> Tensor:
        """One forward pass; a row of logits for each chunk that samples."""
        token_ids: list[int] = []
        spans, outputs = [], []
        for row, start, tokens, first_new_block, new_blocks, samples in plan.chunks:
            if new_blocks:
                end = first_new_block + len(new_blocks)
                self._block_table[row, first_new_block:end] = new_blocks
            token_ids += tokens
            spans.append(Span(row, start, len(tokens)))
            if samples:
                outputs.append(len(token_ids) - 1)
        return self._forward(Batch(token_ids, spans, self._block_table, outputs))
