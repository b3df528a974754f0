"""The largest step, run before any request: it compiles the kernels and shows a step's memory."""

from headrace.execution.runner import Runner
from headrace.request_limits import TOP_LOGPROBS
from headrace.scheduling.budget import EXTRA_LOGITS_A_STEP
from headrace.scheduling.cache_layout import CacheLayout
from headrace.step import BLOCK_TOKENS, Arrival, SamplingSpec, StepPlan


class _FirstTokenOnly:
    failure = None

    def start(self) -> "_FirstTokenOnly":
        return self

    def mask(self) -> bytes:
        return b"\1"

    def accept(self, token_id: int) -> None:
        pass


def warm_up(runner: Runner, layout: CacheLayout, sequences: int, vocab_size: int) -> None:
    """Fresh block tables point at block 0 throughout, so no other block is touched."""
    dearest = SamplingSpec(
        temperature=1.0,
        top_p=0.5,
        repetition_penalty=2.0,
        logprobs=TOP_LOGPROBS.most,
        prompt_logprobs=TOP_LOGPROBS.most,
    )
    longest = min(layout.max_model_len, (layout.table_width - 1) * BLOCK_TOKENS)
    sequences, left = min(sequences, layout.max_chunk), layout.max_chunk
    plan = StepPlan()
    for row in range(sequences):
        length = min(longest, left - (sequences - 1 - row))
        token_ids, left = [token % vocab_size for token in range(length)], left - length
        plan.arrivals.append(Arrival(row, token_ids, dearest, layout.retentions(rolls=False)))
        plan.add(row, 0, token_ids, samples=True)
    if scored := plan.token_ids[1 : plan.lengths[0]][:EXTRA_LOGITS_A_STEP]:
        plan.scores[0] = scored
    runner.launch(plan, dict.fromkeys(plan.rows, _FirstTokenOnly())).result()
