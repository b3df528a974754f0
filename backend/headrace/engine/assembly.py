"""Puts an engine together from its options."""

import logging
import math
from dataclasses import replace
from functools import partial

from headrace.engine.core import Engine, Vitals
from headrace.engine.defaults import GenerationDefaults, read_defaults
from headrace.engine.devices import backend_for
from headrace.engine.intake import Intake
from headrace.engine.machinery import Machinery, blueprint_for, build_machinery
from headrace.engine.sizing import checked_length
from headrace.engine.speculation.draft_model import ModelDrafter
from headrace.engine.speculation.ngram import NgramDrafter
from headrace.engine.speculation.speculator import Speculator
from headrace.errors import about_the_draft_model
from headrace.models.blueprint import Blueprint, read_blueprint
from headrace.ops.interface import Backend
from headrace.options import EngineOptions
from headrace.scheduling.budget import StepBudget
from headrace.scheduling.costs import StepCosts
from headrace.scheduling.pace import PacedBudget
from headrace.scheduling.scheduler import Scheduler
from headrace.source import Source
from headrace.text.loading import has_tokenizer
from headrace.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
# Drafts pay only while few sequences run, so their cache need not be large.
_DRAFT_CACHE_TOKENS = 16384


def assemble(options: EngineOptions, gpu: int | None = None) -> tuple[Intake, Engine]:
    source = Source.fetch(options)
    blueprint = blueprint_for(source, options)  # first, since it gives the clearest refusals
    tokenizer = Tokenizer(source) if options.tokenizer or has_tokenizer(source) else None
    if tokenizer:
        tokenizer.check_size(blueprint.shape.vocab_size)
    defaults = read_defaults(
        source.folder, tokenizer.pretrained.eos_token_id if tokenizer else None
    )
    _log.info("Defaults, as transformers reads generation_config.json: %s", defaults)
    backend = backend_for(options, source.folder, gpu)
    return assemble_on(backend, blueprint, options, defaults, tokenizer)


def assemble_on(
    backend: Backend,
    blueprint: Blueprint,
    options: EngineOptions,
    defaults: GenerationDefaults,
    tokenizer: Tokenizer | None,
) -> tuple[Intake, Engine]:
    # The draft model goes first, since the other's cache takes the memory that is left.
    draft = _draft_machinery(options, blueprint, backend, tokenizer)
    parts = build_machinery(options, blueprint, backend)
    intake = Intake(
        parts.shape.vocab_size,
        parts.limits,
        defaults,
        tokenizer,
        options.enable_prefix_caching,
        options.context_overflow,
        parts.shape.ntk,
    )
    costs, target = StepCosts(parts.kv.layout), options.target_itl_ms
    budget = partial(PacedBudget, costs, target / 1000) if target else StepBudget
    scheduler = Scheduler(parts.kv, parts.max_num_seqs, budget)
    # A GPU shows no progress until its whole step is done.
    stall_seconds = options.stall_timeout or (30 if backend.queues_work else 7)
    vitals = Vitals(parts.failure, parts.runner.progress, stall_seconds)
    if not (target or options.speculative):
        return intake, Engine(scheduler, parts.runner, None, None, backend.queues_work, vitals)
    # Streams wait while a draft model catches up on a prompt, so that gets a part of their target.
    seconds = target / 4000 if target else math.inf
    drafter = ModelDrafter(draft, parts.shape, costs, seconds) if draft else NgramDrafter()
    speculator = Speculator(drafter, scheduler, costs) if options.speculative else None
    return intake, Engine(scheduler, parts.runner, costs, speculator, vitals=vitals)


def _draft_machinery(
    options: EngineOptions, target: Blueprint, backend: Backend, tokenizer: Tokenizer | None
) -> Machinery | None:
    draft = options.of_draft_model()
    if draft is None:
        return None
    length = checked_length(options, target.shape.lengths)
    with about_the_draft_model(draft.model):
        source = Source.fetch(draft)
        blueprint = read_blueprint(source)
        if tokenizer:
            tokenizer.check_draft_model(source)
        draft = replace(
            draft,
            max_model_len=min(length, blueprint.shape.lengths.most),
            kv_cache_tokens=min(options.kv_cache_tokens or 2**30, _DRAFT_CACHE_TOKENS),
        )
        return build_machinery(draft, blueprint, backend)
