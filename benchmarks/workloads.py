"""Seeded workloads: greedy, end-of-sequence ignored, no two prompts sharing a prefix."""

import random
import re
from dataclasses import dataclass
from functools import cache

from headrace.step import BLOCK_TOKENS, blocks_for
from headrace.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    text: str
    token_ids: list[int]
    output_tokens: int
    # For a lone job: the clock starts at its first token.
    untimed_prompt: bool = False


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    concurrency: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    # Brief ones are run more often, since a moment's noise moves them more.
    runs_a_round: int = 1
    untimed_prompt: bool = False

    @property
    def kv_cache_tokens(self) -> int:
        """Enough that no request is preempted."""
        longest = self.prompt_tokens[1] + self.output_tokens[1]
        return self.concurrency * blocks_for(longest) * BLOCK_TOKENS

    def counted_tokens(self, jobs: list[Job]) -> int:
        """Those of the output; or of the prompt, if that is nearly all the work."""
        prefills = self.output_tokens == (1, 1)
        return sum(
            len(job.token_ids) if prefills else job.output_tokens - job.untimed_prompt
            for job in jobs
        )

    def jobs(self, tokenizer: Tokenizer, round_number: int) -> list[Job]:
        """Every round has the same lengths but new words, so that no cache helps."""
        lengths, words = random.Random(self.name), random.Random(f"{self.name} {round_number}")
        vocabulary = _whole_words(tokenizer)
        jobs = []
        for _ in range(self.requests):
            token_ids = words.choices(vocabulary, k=lengths.randint(*self.prompt_tokens))
            text = tokenizer.decode(token_ids)
            outputs = lengths.randint(*self.output_tokens)
            jobs.append(Job(text, tokenizer.encode(text), outputs, self.untimed_prompt))
        return jobs


WORKLOADS = (
    Workload("solo", 1, 1, prompt_tokens=(32, 32), output_tokens=(128, 128), runs_a_round=2),
    Workload("chat", 32, 16, prompt_tokens=(32, 224), output_tokens=(32, 160)),
    Workload("prefill", 1, 1, prompt_tokens=(512, 512), output_tokens=(1, 1), runs_a_round=2),
    Workload("long", 1, 1, prompt_tokens=(4096, 4096), output_tokens=(1, 1)),
    Workload("deep", 1, 1, (4096, 4096), output_tokens=(129, 129), untimed_prompt=True),
)
SHORT_WORKLOADS = (
    Workload("solo", 1, 1, prompt_tokens=(8, 8), output_tokens=(24, 24), runs_a_round=2),
    Workload("chat", 16, 16, prompt_tokens=(8, 32), output_tokens=(8, 24)),
    Workload("prefill", 1, 1, prompt_tokens=(128, 128), output_tokens=(1, 1), runs_a_round=2),
    Workload("long", 1, 1, prompt_tokens=(768, 768), output_tokens=(1, 1)),
    Workload("deep", 1, 1, (768, 768), output_tokens=(25, 25), untimed_prompt=True),
)
WARM_UP = Workload("warm-up", 2, 2, prompt_tokens=(32, 32), output_tokens=(8, 8))


@cache
def _whole_words(tokenizer: Tokenizer) -> list[int]:
    """Tokens that come back as themselves when their text is joined and encoded again."""
    size = tokenizer.backend.get_vocab_size()
    pieces = ((token, tokenizer.piece(token)) for token in range(size))
    return [token for token, piece in pieces if re.fullmatch(" [a-z]{3,}", piece)]
