"""One step of in-flight batching: schedule, run, and decide who has finished."""

import logging
import time
from dataclasses import dataclass, field

from headrace.engine.request import Abort, Choice, Event, Request, Token
from headrace.engine.speculation.speculator import Speculator
from headrace.errors import first_line
from headrace.execution.runner import Runner
from headrace.scheduling.costs import StepCosts
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.sequence import Sequence
from headrace.step import Sample, StepPlan, StepResult

_log = logging.getLogger(__name__)
_NO_TOKEN = (
    "no token could be chosen: the model's logits are not finite,"
    " or logit_bias, bad_words and min_tokens together ban every token"
)


@dataclass(frozen=True)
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


@dataclass
class Latencies:
    """Seconds, one entry a token."""

    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)


class Engine:
    """Not thread-safe. Each request added gets exactly one event that ends it."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        costs: StepCosts | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._costs = costs
        self._speculator = speculator
        self._scheduler = scheduler
        self._runner = runner
        self.requests: dict[str, Request] = {}
        self._choices: dict[Sequence, Choice] = {}
        self._prompt_tokens = self._generated_tokens = 0
        # Of the latest step.
        self.latencies = Latencies()

    def add(self, request: Request) -> None:
        self.requests[request.key] = request
        self._prompt_tokens += len(request.prompt)
        for choice in request.unfinished:
            self._choices[choice.sequence] = choice
            self._scheduler.add(choice.sequence)

    def abort(self, abort: Abort) -> list[Event]:
        """Ends a request now, unless it has already ended."""
        if abort.request.key not in self.requests:
            return []
        for choice in abort.request.unfinished[:]:
            self._retire(choice)
        return [abort]

    def step(self) -> list[Event]:
        plan = self._scheduler.schedule()
        self.latencies = Latencies()
        try:
            result = self._run(plan)
        except Exception as error:
            _log.exception("a step failed")
            message = f"the engine failed in a step: {first_line(error)}"
            # Newcomers too, since the runner may not have taken them in.
            rows = [each.row for each in plan.chunks] + [each.row for each in plan.arrivals]
            failed = [self._choice_in(row).request for row in rows]
            return [e for request in failed for e in self.abort(Abort(request, "error", message))]

        self._scheduler.commit(plan, result)
        for row, scores in result.scores.items():
            self._choice_in(row).request.prompt_scores += scores
        events: list[Event] = []
        now = time.monotonic()
        for row, choice in [(row, self._choice_in(row)) for row in result.samples]:
            samples = (result.samples[row], *result.after_drafts.get(row, ()))
            for drafts, sample in enumerate(samples):
                if choice.sequence not in self._choices:  # it has just ended, or a sibling failed
                    break
                if sample is None:
                    events += self.abort(Abort(choice.request, "error", _NO_TOKEN))
                    break
                if drafts:
                    self._scheduler.confirm_draft(choice.sequence, sample.token_id)
                events.append(self._accept(choice, sample, now))
        return events

    def stats(self) -> Stats:
        scheduler = self._scheduler
        running = len({self._choices[sequence].request for sequence in scheduler.running})
        return Stats(
            requests_running=running,
            requests_waiting=len(self.requests) - running,
            kv_blocks_used=sum(pool.used for pool in scheduler.kv.pools),
            kv_blocks=sum(pool.size for pool in scheduler.kv.pools),
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            prefix_cache_hit_tokens=scheduler.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            draft_tokens=self._speculator.drafted if self._speculator else 0,
            accepted_draft_tokens=self._speculator.accepted if self._speculator else 0,
        )

    def _run(self, plan: StepPlan) -> StepResult:
        if self._speculator:
            self._speculator.add_drafts(plan)
        start = time.perf_counter()
        result = self._runner.launch(plan).result()
        if self._costs:
            self._costs.record(plan, self._scheduler.by_row, time.perf_counter() - start)
        if self._speculator:
            self._speculator.learn(plan, result)
        return result

    def _choice_in(self, row: int) -> Choice:
        return self._choices[self._scheduler.by_row[row]]

    def _accept(self, choice: Choice, sample: Sample, now: float) -> Token:
        request = choice.request
        self._generated_tokens += 1
        if choice.last_token_at is None:
            self.latencies.first_token.append(now - request.arrived_at)
        else:
            self.latencies.between_tokens.append(now - choice.last_token_at)
        choice.last_token_at = now
        finish = choice.finish_after(sample.token_id)
        if finish is not None:
            self._retire(choice)
        return Token(request, choice.index, sample, finish, ends_request=not request.unfinished)

    def _retire(self, choice: Choice) -> None:
        self._scheduler.remove(choice.sequence)
        if self._speculator:
            self._speculator.forget(choice.sequence)
        del self._choices[choice.sequence]
        choice.request.unfinished.remove(choice)
        if not choice.request.unfinished:
            del self.requests[choice.request.key]
