"""Puts an engine together from its options."""

import logging
from dataclasses import dataclass
from pathlib import Path

from headrace import hub, resources
from headrace.engine.core import Engine
from headrace.engine.defaults import read_defaults
from headrace.engine.intake import Intake
from headrace.engine.limits import Limits, why_not_roll
from headrace.engine.sizing import checked_length, plan_cache
from headrace.errors import InvalidOptionError
from headrace.execution.runner import ModelRunner
from headrace.models.families import read_architecture
from headrace.models.loading import load_decoder
from headrace.ops.cpu.backend import CpuBackend
from headrace.options import EngineOptions
from headrace.scheduling.budget import SCORED_TOKENS_A_STEP
from headrace.scheduling.kv_manager import KvManager
from headrace.scheduling.scheduler import Scheduler
from headrace.step import BLOCK_TOKENS
from headrace.text.tokenizer import Tokenizer, has_tokenizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machinery:
    """What any scheduler drives: ours, or a RaggedEngine user's."""

    vocab_size: int
    limits: Limits
    kv: KvManager
    runner: ModelRunner


def assemble(options: EngineOptions) -> tuple[Intake, Engine]:
    folder = hub.fetch_description(options.model)
    read_architecture(folder)  # the clearest refusals come from here, so it goes first
    defaults = read_defaults(folder)
    tokenizer = Tokenizer(folder) if has_tokenizer(folder) else None
    parts = build_machinery(options, folder, options.max_num_seqs)
    intake = Intake(
        parts.vocab_size,
        parts.limits,
        defaults,
        tokenizer,
        options.enable_prefix_caching,
        options.context_overflow,
    )
    return intake, Engine(Scheduler(parts.kv, options.max_num_seqs), parts.runner)


def build_machinery(options: EngineOptions, folder: Path, sequences: int) -> Machinery:
    """`sequences` is how many may hold blocks at once."""
    backend = CpuBackend(options.num_threads or resources.usable_cores(), options.cpu_isa)
    shape = read_architecture(folder)
    length, learned = checked_length(options, shape.max_positions), bool(shape.position_embedding)
    rolls = options.context_overflow == "roll"
    if rolls and (reason := why_not_roll(learned, length)):
        raise InvalidOptionError(reason)
    model = load_decoder(shape, hub.fetch_weights(options.model, folder, verify=True), backend)

    block_bytes = backend.kv_block_bytes(shape.kv_heads, shape.head_dim)
    layout, layer_groups = plan_cache(
        shape, options, sequences, block_bytes, resources.free_memory()
    )
    limits = Limits(layout, shape.max_positions, learned)
    if rolls and (reason := limits.why_no_room_to_roll()):
        raise InvalidOptionError(reason)
    blocks = [group.blocks for group in layout.groups]
    runner = ModelRunner(
        model,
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
    return Machinery(shape.vocab_size, limits, KvManager(layout), runner)
