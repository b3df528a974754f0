"""Puts an engine together from its options."""

import logging
from dataclasses import dataclass

from headrace import resources
from headrace.engine.core import Engine
from headrace.engine.defaults import read_defaults
from headrace.engine.intake import Intake
from headrace.engine.limits import Limits, why_not_roll
from headrace.engine.sizing import checked_length, plan_cache
from headrace.errors import InvalidOptionError
from headrace.execution.runner import ModelRunner
from headrace.models.blueprint import Blueprint, read_blueprint
from headrace.ops.cpu.backend import CpuBackend
from headrace.options import EngineOptions
from headrace.scheduling.budget import SCORED_TOKENS_A_STEP
from headrace.scheduling.kv_manager import KvManager
from headrace.scheduling.scheduler import Scheduler
from headrace.source import Source
from headrace.step import BLOCK_TOKENS
from headrace.text.tokenizer import Tokenizer, has_tokenizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machinery:
    """What any scheduler drives: ours, or a RaggedEngine user's."""

    limits: Limits
    kv: KvManager
    runner: ModelRunner


def assemble(options: EngineOptions) -> tuple[Intake, Engine]:
    source = Source.fetch(options)
    # The clearest refusals come from here, so it goes first.
    blueprint = read_blueprint(source.folder, options.trust_remote_code)
    defaults = read_defaults(source.folder)
    tokenizer = Tokenizer(source) if options.tokenizer or has_tokenizer(source) else None
    parts = build_machinery(options, source, blueprint, options.max_num_seqs)
    intake = Intake(
        blueprint.shape.vocab_size,
        parts.limits,
        defaults,
        tokenizer,
        options.enable_prefix_caching,
        options.context_overflow,
        blueprint.shape.ntk,
    )
    return intake, Engine(Scheduler(parts.kv, options.max_num_seqs), parts.runner)


def build_machinery(
    options: EngineOptions, source: Source, blueprint: Blueprint, sequences: int
) -> Machinery:
    """`sequences` is how many may hold blocks at once."""
    backend = CpuBackend(options.num_threads or resources.usable_cores(), options.cpu_isa)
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
        max_outputs=options.max_num_seqs + SCORED_TOKENS_A_STEP,
    )
    _log.info(
        "Engine: %s, up to %d tokens a sequence, KV cache of %s tokens (%.2f GB when full)",
        backend.description,
        limits.sequence_tokens,
        " and ".join(str(count * BLOCK_TOKENS) for count in blocks),
        sum(blocks[group] for group in layer_groups) * block_bytes / 1e9,
    )
    return Machinery(limits, KvManager(layout), runner)
