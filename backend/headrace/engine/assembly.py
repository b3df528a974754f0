"""Puts an engine together from its options."""

import math
from dataclasses import replace
from functools import partial

from headrace.engine.core import Engine
from headrace.engine.defaults import read_defaults
from headrace.engine.intake import Intake
from headrace.engine.machinery import Machinery, backend_for, build_machinery
from headrace.engine.speculation.draft_model import ModelDrafter
from headrace.engine.speculation.drafter import Drafter
from headrace.engine.speculation.ngram import NgramDrafter
from headrace.engine.speculation.speculator import Speculator
from headrace.errors import about_the_draft_model
from headrace.models.blueprint import read_blueprint
from headrace.options import EngineOptions
from headrace.scheduling.budget import StepBudget
from headrace.scheduling.costs import StepCosts
from headrace.scheduling.pace import PacedBudget
from headrace.scheduling.scheduler import Scheduler
from headrace.source import Source
from headrace.step import BLOCK_TOKENS
from headrace.text.loading import has_tokenizer
from headrace.text.tokenizer import Tokenizer

# Drafts pay only while few sequences run, so their cache need not be large.
_DRAFT_CACHE_TOKENS = 16384


def assemble(options: EngineOptions) -> tuple[Intake, Engine]:
    source = Source.fetch(options)
    blueprint = read_blueprint(source)  # the clearest refusals come from here, so it goes first
    defaults = read_defaults(source.folder)
    tokenizer = Tokenizer(source) if options.tokenizer or has_tokenizer(source) else None
    if tokenizer:
        tokenizer.check_size(blueprint.shape.vocab_size)
    parts = build_machinery(options, source, blueprint, backend_for(options), options.max_num_seqs)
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
    scheduler = Scheduler(parts.kv, options.max_num_seqs, budget)
    speculator = None
    if options.speculative:
        speculator = Speculator(_drafter(options, parts, tokenizer, costs), scheduler, costs)
    return intake, Engine(
        scheduler, parts.runner, costs if target or speculator else None, speculator
    )


def _drafter(
    options: EngineOptions, target: Machinery, tokenizer: Tokenizer | None, costs: StepCosts
) -> Drafter:
    draft = options.of_draft_model()
    if draft is None:
        return NgramDrafter()
    with about_the_draft_model(draft.model):
        source = Source.fetch(draft)
        blueprint = read_blueprint(source)
        if tokenizer:
            tokenizer.check_draft_model(source)
        held = max(pool.size for pool in target.kv.pools) * BLOCK_TOKENS
        draft = replace(
            draft,
            max_model_len=min(target.kv.layout.max_model_len, blueprint.shape.lengths.most),
            kv_cache_tokens=min(held, _DRAFT_CACHE_TOKENS),
        )
        parts = build_machinery(draft, source, blueprint, target.backend, options.max_num_seqs)
    # Streams wait while it catches up on a prompt, so that gets a part of their target only.
    seconds = options.target_itl_ms / 4000 if options.target_itl_ms else math.inf
    return ModelDrafter(parts, options.max_num_seqs, target.shape, costs, seconds)
