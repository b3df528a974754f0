"""Every metric, declared once. The docs' table comes from here."""

from typing import NamedTuple


class MetricSpec(NamedTuple):
    name: str
    # The field of the engine's Stats or Latencies.
    source: str
    help: str


GAUGES = (
    MetricSpec("headrace_requests_running", "requests_running", "Requests in the running batch."),
    MetricSpec("headrace_requests_waiting", "requests_waiting", "Requests queued or preempted."),
    MetricSpec("headrace_kv_blocks_used", "kv_blocks_used", "KV blocks held by live requests."),
    MetricSpec("headrace_kv_blocks_capacity", "kv_blocks", "KV blocks in the pool."),
)
COUNTERS = (
    MetricSpec("headrace_requests_completed_total", "completed", "Requests that were answered."),
    MetricSpec("headrace_requests_cancelled_total", "cancelled", "Requests that clients gave up."),
    MetricSpec("headrace_requests_timed_out_total", "timed_out", "Requests ended by a deadline."),
    MetricSpec("headrace_requests_failed_total", "failed", "Requests that the engine failed on."),
    MetricSpec("headrace_requests_refused_total", "refused", "Requests that met a full queue."),
    MetricSpec(
        "headrace_prompt_tokens_total", "prompt_tokens", "Prompt tokens accepted, once a request."
    ),
    MetricSpec("headrace_generated_tokens_total", "generated_tokens", "Tokens generated."),
    MetricSpec(
        "headrace_prefix_cache_hit_tokens_total",
        "prefix_cache_hit_tokens",
        "Prompt tokens that a new sequence found in the cache.",
    ),
    MetricSpec(
        "headrace_preemptions_total", "preemptions", "Times a sequence gave its blocks back early."
    ),
    MetricSpec("headrace_draft_tokens_total", "draft_tokens", "Guessed tokens that were checked."),
    MetricSpec(
        "headrace_accepted_draft_tokens_total", "accepted_draft_tokens", "Those that were right."
    ),
)
HISTOGRAMS = (
    MetricSpec(
        "headrace_time_to_first_token_seconds",
        "first_token",
        "From a request's incoming at the engine to each sequence's first token.",
    ),
    MetricSpec(
        "headrace_inter_token_latency_seconds",
        "between_tokens",
        "Between two tokens of a sequence, in the engine.",
    ),
)
