"""Puts an engine together from its options."""

import logging

from headrace import hub, resources
from headrace.engine.core import Engine
from headrace.engine.defaults import read_defaults
from headrace.engine.intake import Intake
from headrace.engine.limits import Limits, checked_length, pool_blocks
from headrace.execution.runner import ModelRunner
from headrace.models.families import read_architecture
from headrace.models.loading import load_decoder
from headrace.ops.cpu.backend import CpuBackend
from headrace.options import EngineOptions
from headrace.scheduling.kv_manager import KvManager
from headrace.scheduling.scheduler import Scheduler
from headrace.step import BLOCK_TOKENS
from headrace.text.tokenizer import Tokenizer, has_tokenizer

_log = logging.getLogger(__name__)


def assemble(options: EngineOptions) -> tuple[Intake, Engine]:
    backend = CpuBackend(options.num_threads or resources.usable_cores(), options.cpu_isa)
    folder = hub.fetch_description(options.model)
    shape = read_architecture(folder)
    length = checked_length(options, shape.max_positions)
    defaults = read_defaults(folder)
    tokenizer = Tokenizer(folder) if has_tokenizer(folder) else None
    model = load_decoder(shape, hub.fetch_weights(options.model, folder), backend)

    block_bytes = len(shape.layers) * backend.kv_block_bytes(shape.kv_heads, shape.head_dim)
    num_blocks = pool_blocks(options, length, block_bytes, resources.free_memory())
    limits = Limits(shape.max_positions, length, num_blocks)
    runner = ModelRunner(
        model,
        backend,
        num_blocks=num_blocks,
        max_model_len=limits.sequence_tokens,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
    )
    scheduler = Scheduler(
        KvManager(num_blocks), options.max_num_seqs, options.max_num_batched_tokens
    )
    _log.info(
        "Engine: %s, up to %d tokens a sequence, KV cache of %d tokens (%.2f GB when full)",
        backend.description,
        limits.sequence_tokens,
        num_blocks * BLOCK_TOKENS,
        num_blocks * block_bytes / 1e9,
    )
    intake = Intake(shape.vocab_size, limits, defaults, tokenizer, options.enable_prefix_caching)
    return intake, Engine(scheduler, runner)
