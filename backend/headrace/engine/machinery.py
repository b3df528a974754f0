"""A loaded model with its cache: what any scheduler drives, ours or a RaggedEngine user's."""

import logging
from dataclasses import dataclass

from headrace import resources
from headrace.engine.limits import Limits, why_not_roll
from headrace.engine.sizing import checked_length, plan_cache
from headrace.errors import InvalidOptionError
from headrace.execution.runner import ModelRunner
from headrace.models.blueprint import Blueprint
from headrace.models.shape import ModelShape
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.interface import Backend
from headrace.options import EngineOptions
from headrace.scheduling.budget import EXTRA_LOGITS_A_STEP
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


def backend_for(options: EngineOptions) -> Backend:
    return CpuBackend(options.num_threads or resources.usable_cores(), options.cpu_isa)


def build_machinery(
    options: EngineOptions, source: Source, blueprint: Blueprint, backend: Backend, sequences: int
) -> Machinery:
    """`sequences` is how many may hold blocks at once."""
    shape, rolls = blueprint.shape, options.context_overflow == "roll"
    length = checked_length(options, shape.lengths)
    if rolls and (reason := why_not_roll(shape.obstacle_to_rolling, length)):
        raise InvalidOptionError(reason)
    _log.info("The model runs on %s", blueprint.path)
    model = blueprint.load(source.weights(verify=True), backend)

    block_bytes = backend.kv_block_bytes(shape.kv_heads, shape.head_dim)
    layout, layer_groups = plan_cache(
        shape, options, sequences, block_bytes, resources.free_memory()
    )
    limits = Limits(layout, shape.lengths.most, shape.obstacle_to_rolling)
    if rolls and (reason := limits.why_no_room_to_roll()):
        raise InvalidOptionError(reason)
    blocks = [group.blocks for group in layout.groups]
    runner = ModelRunner(
        model,
        shape,
        backend,
        layer_groups=layer_groups,
        group_blocks=blocks,
        table_shape=(sequences, layout.table_width),
        max_tokens=options.max_num_batched_tokens,
        max_outputs=options.max_num_seqs + EXTRA_LOGITS_A_STEP,
    )
    _log.info(
        "Engine: %s, up to %d tokens a sequence, KV cache of %s tokens (%.2f GB when full)",
        backend.description,
        limits.sequence_tokens,
        " and ".join(str(count * BLOCK_TOKENS) for count in blocks),
        sum(blocks[group] for group in layer_groups) * block_bytes / 1e9,
    )
    return Machinery(shape, backend, limits, KvManager(layout), runner)
