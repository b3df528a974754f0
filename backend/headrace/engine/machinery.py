"""A loaded model with its cache: what any scheduler drives, ours or a RaggedEngine user's."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from headrace.engine.limits import Limits, why_not_roll
from headrace.engine.rehearsal import rehearse
from headrace.engine.sizing import checked_length, plan_cache
from headrace.errors import InvalidOptionError, ModelError
from headrace.execution.runner import ModelRunner
from headrace.models.blueprint import Blueprint, read_blueprint
from headrace.models.shape import ModelShape, Pool
from headrace.models.sharding import Shard, shardable_architecture
from headrace.ops.interface import Backend
from headrace.options import EngineOptions
from headrace.parallel.leader import Leader
from headrace.scheduling.budget import EXTRA_LOGITS_A_STEP
from headrace.scheduling.cache_layout import CacheLayout
from headrace.scheduling.kv_manager import KvManager
from headrace.source import Source
from headrace.step import BLOCK_TOKENS

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machinery:
    shape: ModelShape
    backend: Backend
    limits: Limits
    kv: KvManager
    runner: ModelRunner
    max_num_seqs: int
    ranks: Leader | None

    def failure(self) -> str | None:
        """Why it can run no more steps, if so."""
        return (self.ranks.failure() if self.ranks else None) or self.backend.failure()


def blueprint_for(source: Source, options: EngineOptions) -> Blueprint:
    """The model, over as many ranks as the options ask for."""
    size = options.tensor_parallel_size
    if size == 1:
        return read_blueprint(source)
    shard = Shard(shardable_architecture(source.folder, size), 0, size)
    shape = replace(shard.architecture.shape, kv_heads=shard.kv_heads)
    load = partial(Leader, shard, source, options)
    return Blueprint(shape, f"the tuned decoder, over {size} ranks", load)


@contextmanager
def _fitting_the_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(
            "the GPU lacks the memory for the weights, a step and the cache; raise"
            " --tensor-parallel-size, or lower --max-num-batched-tokens or --kv-cache-tokens"
        ) from error


@_fitting_the_gpu()
def build_machinery(
    options: EngineOptions, blueprint: Blueprint, backend: Backend, rows: int | None = None
) -> Machinery:
    """`rows` is how many sequences may hold blocks at once, if not as many as run at once."""
    shape, rolls = blueprint.shape, options.context_overflow == "roll"
    length = checked_length(options, shape.lengths)
    if rolls and (reason := why_not_roll(shape.obstacle_to_rolling, length)):
        raise InvalidOptionError(reason)
    _log.info("The model runs on %s", blueprint.path)
    model = blueprint.load(backend)
    ranks = model if isinstance(model, Leader) else None
    cache_room = ranks.cache_room if ranks else backend.cache_room

    seqs = options.max_num_seqs or (256 if backend.queues_work else 128)
    chunk = options.max_num_batched_tokens or (8192 if backend.queues_work else 512)
    block_bytes = backend.kv_block_bytes(shape.kv_heads, shape.head_dim)
    plan = partial(plan_cache, shape, options, rows or seqs, chunk, block_bytes)
    layout, layer_groups = plan(cache_room())

    def runner_for(layout: CacheLayout, blocks: Sequence[int]) -> ModelRunner:
        runner = ModelRunner(
            model,
            backend,
            [Pool(group, blocks[group]) for group in layer_groups],
            table_shape=(rows or seqs, layout.table_width),
            max_tokens=chunk,
            max_outputs=seqs + EXTRA_LOGITS_A_STEP,
        )
        if backend.queues_work:
            rehearse(runner, layout, min(seqs, rows or seqs), shape.vocab_size)
        return runner

    # On a GPU, a step takes memory that the cache cannot have. So one runs first, on one block.
    layout, _ = plan(cache_room(partial(runner_for, layout, [1] * len(layout.groups))))
    limits = Limits(layout, shape.lengths.most, shape.obstacle_to_rolling)
    if rolls and (reason := limits.why_no_room_to_roll()):
        raise InvalidOptionError(reason)
    blocks = [group.blocks for group in layout.groups]
    runner = runner_for(layout, blocks)
    _log.info(
        "Engine: %s, up to %d tokens a sequence, KV cache of %s tokens (%.2f GB when full)",
        backend.description,
        limits.sequence_tokens,
        " and ".join(str(count * BLOCK_TOKENS) for count in blocks),
        sum(blocks[group] for group in layer_groups) * block_bytes / 1e9,
    )
    return Machinery(shape, backend, limits, KvManager(layout), runner, seqs, ranks)
