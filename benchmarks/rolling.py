"""Perplexity past the cache's length: rolling with sinks, beside recomputing each window."""

import math
import statistics
from collections.abc import Sequence

from benchmarks.quality import english
from headrace import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_TOKENS = 512
# A recomputed window scores this many tokens at its end, and so shows each nearly all the context.
_STRIDE = 32


def perplexities(ranges: Sequence[range]) -> list[tuple[float, float]]:
    """Rolled and recomputed, for the tokens at each range of positions."""
    text = english(MODEL, max(each.stop for each in ranges))
    llm = LLM(MODEL, max_model_len=CACHE_TOKENS)
    rolled = _logprobs(llm, text, "roll")
    results = []
    for positions in ranges:
        recomputed = []
        for end in range(positions.start + _STRIDE, positions.stop + 1, _STRIDE):
            recomputed += _logprobs(llm, text[end - CACHE_TOKENS + 1 : end], "error")[-_STRIDE:]
        kept = [rolled[position - 1] for position in positions]
        results.append((math.exp(-statistics.mean(kept)), math.exp(-statistics.mean(recomputed))))
    return results


def _logprobs(llm: LLM, token_ids: list[int], overflow: str) -> list[float]:
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, context_overflow=overflow)
    entries = llm.generate([token_ids], params)[0].prompt_logprobs or []
    return [entry[token].logprob for token, entry in zip(token_ids, entries, strict=True) if entry]


RANGES = (range(512, 1536), range(8704, 9728))

if __name__ == "__main__":
    print("| Positions | Rolled | Each window recomputed |\n|---|---|---|")
    for span, (with_sinks, anew) in zip(RANGES, perplexities(RANGES), strict=True):
        print(f"| {span.start:,} to {span.stop:,} | {with_sinks:.2f} | {anew:.2f} |")
