"""Sends responses on a thread of its own, so that the engine's loop never waits for Triton.

A response costs far more than a token, so a request's tokens are merged while they wait: for the
stream delay, or for as long as this thread or the detokenizer is behind.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from headrace.engine.request import Abort, Event, Request, Token
from headrace.triton_models.transport.lines import EnsembleCall, Lines
from headrace.triton_models.transport.relay import ABORT_STATUSES, Delta, Error, Relay
from headrace.triton_models.transport.stream_delay import StreamDelay

_log = logging.getLogger(__name__)
_PROBE_SECONDS = 0.25
# Beyond this, probes slow down rather than crowd out the tokens of a long queue.
_MOST_PROBES_A_SECOND = 400
# The same for streams whose tokens flow, and for those of them that the gateway cancels itself.
_MOST_FOR_STREAMS, _MOST_WITH_TICKETS = 256, 16
# So many times slower while tokens wait for the detokenizer.
_WHILE_BEHIND = 3
# Probes that are nearly due leave together, since the thread looks at every request as it wakes.
_NEARLY = 0.9


class Channel(EnsembleCall, Protocol):
    """The way back to one request's client."""

    def send(self, relay: Relay) -> None: ...

    def complete(self, relay: Relay) -> None:
        """In the place of `send`, for a relay that goes down a line."""

    def is_cancelled(self) -> bool:
        """Never called after the last relay."""

    @property
    def is_relayed(self) -> bool:
        """True if it leads to the detokenizer, where a cancel shows only at a heartbeat."""

    @property
    def has_line(self) -> bool: ...

    @property
    def has_ticket(self) -> bool: ...


@dataclass(slots=True)
class _Progress:
    """Of a sequence that has had a token."""

    logprob_sum: float = 0.0
    # When its last token came, and how long after the one before.
    last_at: float = -math.inf
    last_gap: float = math.inf


@dataclass(slots=True)
class _Mail:
    request: Request
    channel: Channel
    stream: bool
    probed_at: float
    parts: dict[int, Delta] = field(default_factory=dict)
    progress: dict[int, _Progress] = field(default_factory=dict)
    error: Error | None = None
    has_begun: bool = False
    ended: bool = False
    # Whether tokens that are due wait for room on its line.
    is_held: bool = False
    due_at: float = math.inf

    def add(self, token: Token, now: float, delay: float, next_round: float) -> None:
        """Runs on the engine's thread for every token, so it makes few calls."""
        index, sample = token.index, token.sample
        part = self.parts.get(index) or self._start_part(index)
        progress = self.progress[index]
        part.token_ids.append(sample.token_id)
        if sample.logprobs:
            part.rankings.append(sample.logprobs)
            progress.logprob_sum += sample.logprobs[0].logprob
            part.cumulative_logprob = progress.logprob_sum
        if token.finish is not None:
            part.finish_reason, part.stopped_by = token.finish.reason, token.finish.stopped_by
            if token.ends_request:
                self.ended, self.due_at = True, now
        if self.stream:
            # A token waits only if, at the sequence's ITL, another will join it in time.
            # One slow step, as when a prompt arrives, does not change that.
            gap = now - progress.last_at
            due_at = next_round if gap < delay or progress.last_gap < delay else now
            if due_at < self.due_at:
                self.due_at = due_at
            progress.last_at, progress.last_gap = now, gap

    def abort(self, abort: Abort, now: float) -> None:
        self.error, self.ended, self.due_at = (
            (ABORT_STATUSES[abort.reason], abort.message),
            True,
            now,
        )
        if not self.stream:
            self.parts.clear()

    def may_wait(self) -> bool:
        """For room on its line. A request's first and last tokens never do."""
        return self.has_begun and not self.ended and self.channel.has_line

    def take(self) -> Relay:
        parts, self.parts = [self.parts[index] for index in sorted(self.parts)], {}
        self.due_at, self.has_begun, self.is_held = math.inf, True, False
        return Relay(self.request.key, parts=parts, error=self.error, last=self.ended)

    def _start_part(self, index: int) -> Delta:
        part = self.parts[index] = Delta(index)
        if index not in self.progress:
            self.progress[index] = _Progress()
            if index == 0:
                part.prompt_rankings = [each.logprobs for each in self.request.prompt_scores]
        return part


# None stands for a look at whether the client has cancelled.
_Work = list[tuple[_Mail, Relay | None]]


class Outbox:
    def __init__(
        self,
        delay: StreamDelay,
        cancel: Callable[[Request], None],
        before_last: Callable[[], None],
        on_backlog: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._delay_for, self._delay = delay.seconds, 0.0
        self._cancel = cancel
        self._before_last = before_last
        self._mail: dict[str, _Mail] = {}
        self._changed = threading.Condition()
        self._wake_at = math.inf
        self._next_round = 0.0
        self._lines = Lines(self._wake, on_backlog)
        self._closing = False
        # Requests whose last relay has yet to be sent.
        self._unfinished = 0
        self._thread = threading.Thread(target=self._run, name="headrace-outbox", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        return None if self._thread.is_alive() else "the engine can no longer send responses"

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished) or self._lines.is_busy

    def open(self, request: Request, channel: Channel, stream: bool) -> None:
        with self._changed:
            # The first heartbeat finds the line, which is then there for the first token.
            probed_at = -math.inf if channel.has_line else time.monotonic()
            self._mail[request.key] = _Mail(request, channel, stream, probed_at)
            self._unfinished += 1
            self._wake_by(probed_at + _PROBE_SECONDS)

    def post(self, events: list[Event]) -> None:
        with self._changed:
            now = time.monotonic()
            # Waiting tokens all leave together: a burst disturbs the kernels less than a trickle.
            if self._next_round <= now:
                requests = {event.request.key for event in events}
                self._delay = self._delay_for(sum(self._mail[key].stream for key in requests))
                self._next_round = now + self._delay
            soonest = math.inf
            for event in events:
                mail = self._mail[event.request.key]
                if isinstance(event, Abort):
                    mail.abort(event, now)
                elif isinstance(event, Token):
                    mail.add(event, now, self._delay, self._next_round)
                if mail.due_at < soonest and not (mail.is_held and not mail.ended):
                    soonest = mail.due_at
            self._wake_by(soonest)

    def close(self) -> None:
        """Sends what is due, and waits for the thread."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        self._lines.close()

    def _wake(self) -> None:
        with self._changed:
            self._wake_by(-math.inf)

    def _wake_by(self, moment: float) -> None:
        if moment < self._wake_at:
            self._wake_at = moment
            self._changed.notify()

    def _run(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                while not self._closing and (wait := self._wake_at - time.monotonic()) > 0:
                    self._changed.wait(None if wait == math.inf else wait)
                closing, self._wake_at = self._closing, math.inf
            self._lines.receive(time.monotonic())
            with self._changed:
                work = self._collect(time.monotonic())
            if lasts := sum(relay.last for _, relay in work if relay):
                self._before_last()
            for mail, relay in work:
                self._deliver(mail, relay)
            self._lines.flush()
            with self._changed:
                self._unfinished -= lasts
                self._wake_by(self._lines.due_at)

    def _collect(self, now: float) -> _Work:
        """What is due. Room on a line goes to the longest overdue."""
        work: _Work = []
        waiting: list[_Mail] = []
        silent, *streaming = (
            max(_PROBE_SECONDS, len(self._mail) / most)
            for most in (_MOST_PROBES_A_SECOND, _MOST_FOR_STREAMS, _MOST_WITH_TICKETS)
        )
        soonest = self._wake_at
        if any(mail.is_held for mail in self._mail.values()):
            streaming = [_WHILE_BEHIND * each for each in streaming]
        for key, mail in list(self._mail.items()):
            if mail.due_at > now:
                soonest = min(soonest, mail.due_at)
            elif mail.may_wait():
                waiting.append(mail)
            else:
                work.append((mail, mail.take()))
            if mail.ended:
                del self._mail[key]
                continue
            flows = mail.has_begun and mail.channel.has_line
            interval = streaming[mail.channel.has_ticket] if flows else silent
            if mail.probed_at + _NEARLY * interval <= now:
                mail.probed_at = now
                work.append((mail, Relay(key) if mail.channel.is_relayed else None))
            soonest = min(soonest, mail.probed_at + interval)
        has_room = self._lines.rooms()
        for mail in sorted(waiting, key=attrgetter("due_at")):
            mail.is_held = True
            if has_room(mail.channel):
                work.append((mail, mail.take()))
        self._wake_at = soonest
        return work

    def _deliver(self, mail: _Mail, relay: Relay | None) -> None:
        try:
            if relay is not None and mail.channel.has_line:
                mail.channel.complete(relay)
                self._lines.send(mail.channel, relay, time.monotonic())
            elif relay is not None:
                mail.channel.send(relay)
            elif mail.channel.is_cancelled():
                self._cancel(mail.request)
        except Exception:
            # One broken channel must not take the others' thread with it.
            _log.exception("a response could not be sent")
            self._cancel(mail.request)
