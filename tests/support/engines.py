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


def logits_beside(folder, model, **options):
    """Ours for `folder`, and a transformers model's."""
    prompts = [random_prompt(length) for length in (150, 97, 40)]
    results = ragged_logits(folder, prompts, **options)
    with torch.no_grad():
        theirs = [
            model(torch.tensor([ids])).logits[0, at]
            for ids, (_, at) in zip(prompts, results, strict=True)
        ]
    return torch.cat([rows for rows, _ in results]), torch.cat(theirs)


def distance(folder, model, **options):
    """The largest difference between those, in float32."""
    ours, theirs = logits_beside(folder, model, **{"dtype": "float32"} | options)
    return (ours - theirs).abs().max().item()


def divergence(folder, model, **options):
    """The KL that nine rows in ten stay below. Now and then rounding changes a token's experts."""
    ours, theirs = (each.log_softmax(-1) for each in logits_beside(folder, model, **options))
    return (theirs.exp() * (theirs - ours)).sum(-1).quantile(0.9).item()


def chosen(entries):
    """The log probabilities of the tokens that were chosen."""
    return [next(iter(entry.values())).logprob for entry in entries if entry]
