"""What the engine measures of itself."""

from dataclasses import dataclass, field, replace


@dataclass
class Stats:
    requests_running: int = 0
    requests_waiting: int = 0
    kv_blocks_used: int = 0
    kv_blocks: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_cache_hit_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    # Requests by how they ended, which the loop counts.
    completed: int = 0
    cancelled: int = 0
    timed_out: int = 0
    failed: int = 0
    refused: int = 0

    def with_nothing_open(self) -> "Stats":
        return replace(self, requests_running=0, requests_waiting=0, kv_blocks_used=0)


@dataclass
class Latencies:
    """Seconds, one entry a token."""

    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)
