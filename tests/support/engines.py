"""Ways to look inside an engine that users have no need for."""

import random

from headrace import SamplingParams
from tests.support.checkpoints import TINY_VOCAB


def random_prompt(length, seed=0, vocab=TINY_VOCAB):
    return random.Random(f"{length} {seed}").choices(range(10, vocab), k=length)


def stats(llm):
    return llm._engine.stats()


def assert_idle(llm):
    """Every block is back, nobody is left, and a plain request still works."""
    assert len(llm.generate([[10, 11]], SamplingParams(max_tokens=1))[0].token_ids) == 1
    now = stats(llm)
    assert (now.kv_blocks_used, now.requests_running, now.requests_waiting) == (0, 0, 0)
