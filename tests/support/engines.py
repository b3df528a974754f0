"""Ways to look inside an engine that users have no need for."""

import random

import torch

from headrace import RaggedEngine, SamplingParams
from tests.support.checkpoints import TINY_VOCAB


def random_prompt(length, seed=0, vocab=TINY_VOCAB):
    return random.Random(f"{length} {seed}").choices(range(10, vocab), k=length)


def stats(llm):
    return llm.engine.stats()


def assert_idle(llm):
    """Every block is back, nobody is left, and a plain request still works."""
    assert len(llm.generate([[10, 11]], SamplingParams(max_tokens=1))[0].token_ids) == 1
    now = stats(llm)
    assert (now.kv_blocks_used, now.requests_running, now.requests_waiting) == (0, 0, 0)


def ragged_logits(folder, prompts, **options):
    """Each prompt's logits at the positions where its chunks end, and those positions.

    Chunks differ in size, so that batches mix single tokens with parts of prompts.
    """
    engine, rng = RaggedEngine(folder, **options), random.Random(0)
    ends, logits = [[0] for _ in prompts], [[] for _ in prompts]
    while uids := [uid for uid, prompt in enumerate(prompts) if ends[uid][-1] < len(prompt)]:
        for uid in uids:
            ends[uid].append(min(len(prompts[uid]), ends[uid][-1] + rng.choice([1, 1, 6, 33])))
        chunks = [prompts[uid][ends[uid][-2] : ends[uid][-1]] for uid in uids]
        for uid, row in zip(uids, engine.put(uids, chunks), strict=True):
            logits[uid].append(row)
    return [
        (torch.stack(rows), torch.tensor(at[1:]) - 1) for rows, at in zip(logits, ends, strict=True)
    ]


def distance(folder, model, **options):
    """The largest difference between our logits for `folder` and a transformers model's."""
    prompts = [random_prompt(length) for length in (150, 97, 40)]
    results = zip(prompts, ragged_logits(folder, prompts, **options), strict=True)
    with torch.no_grad():
        gaps = [model(torch.tensor([ids])).logits[0, at] - rows for ids, (rows, at) in results]
    return torch.cat(gaps).abs().max().item()


def chosen(entries):
    """The log probabilities of the tokens that were chosen."""
    return [next(iter(entry.values())).logprob for entry in entries if entry]
