"""Sends responses on a thread of its own, so that the engine's loop never waits for Triton.

A response costs far more than a token, so a request's tokens are merged while they wait: for the
stream delay, or for as long as this thread is behind.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from headrace.engine.request import Abort, Event, Request, Token
from headrace.triton_models.relay import ErrorCode, Part, Relay

_log = logging.getLogger(__name__)
_ERROR_CODES: dict[str, ErrorCode] = {
    "cancelled": "CANCELLED",
    "error": "INTERNAL",
    "shutdown": "UNAVAILABLE",
}
_PROBE_SECONDS = 0.25
# Beyond this, probes slow down rather than crowd out the tokens of a long queue.
_MOST_PROBES_A_SECOND = 400


class Channel(Protocol):
    """The way back to one request's client."""

    def send(self, relay: Relay) -> None: ...

    def is_cancelled(self) -> bool:
        """Never called after the last relay."""

    @property
    def needs_heartbeats(self) -> bool:
        """True where a cancel shows only in answer to something sent."""


@dataclass
class _Mail:
    request: Request
    channel: Channel
    stream: bool
    probed_at: float
    parts: dict[int, Part] = field(default_factory=dict)
    # For each sequence that has had a token.
    logprob_sums: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    # For each sequence, when its last token came and how long after the one before.
    paces: dict[int, tuple[float, float]] = field(default_factory=dict)
    error: tuple[ErrorCode, str] | None = None
    ended: bool = False
    due_at: float = math.inf

    def add(self, event: Event, now: float, delay: float, next_round: float) -> None:
        if isinstance(event, Abort):
            self.error, self.ended = (_ERROR_CODES[event.reason], event.message), True
            if not self.stream:
                self.parts.clear()
        else:
            if self.stream:
                # A token waits only if, at the stream's pace, another will join it in time.
                # One slow step, as when a prompt arrives, does not change the pace.
                last_at, last_gap = self.paces.get(event.index, (-math.inf, math.inf))
                in_company = min(now - last_at, last_gap) < delay
                self.due_at = min(self.due_at, next_round if in_company else now)
                self.paces[event.index] = now, now - last_at
            self._append(event)
        if self.ended:
            self.due_at = now

    def _append(self, event: Token) -> None:
        part = self.parts.get(event.index) or self.parts.setdefault(event.index, Part(event.index))
        if event.index == 0 and 0 not in self.logprob_sums:
            part.prompt_rankings = [each.logprobs for each in self.request.prompt_scores]
        part.token_ids.append(event.sample.token_id)
        if event.sample.logprobs:
            part.rankings.append(event.sample.logprobs)
            self.logprob_sums[event.index] += event.sample.logprobs[0].logprob
        part.cumulative_logprob = self.logprob_sums[event.index]
        if event.finish is not None:
            part.finish_reason, part.stopped_by = event.finish.reason, event.finish.stopped_by
        self.ended = event.ends_request

    def take(self) -> Relay:
        parts, self.parts = [self.parts[index] for index in sorted(self.parts)], {}
        self.due_at = math.inf
        return Relay(self.request.key, parts=parts, error=self.error, last=self.ended)


class Outbox:
    def __init__(
        self, delay: float, cancel: Callable[[Request], None], before_last: Callable[[], None]
    ) -> None:
        self._delay = delay
        self._cancel = cancel
        self._before_last = before_last
        self._mail: dict[str, _Mail] = {}
        self._changed = threading.Condition()
        self._wake_at = math.inf
        self._next_round = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="headrace-outbox", daemon=True)
        self._thread.start()

    def open(self, request: Request, channel: Channel, stream: bool) -> None:
        with self._changed:
            now = time.monotonic()
            self._mail[request.key] = _Mail(request, channel, stream, probed_at=now)
            self._wake_by(now + _PROBE_SECONDS)

    def cancel(self, key: str) -> None:
        with self._changed:
            mail = self._mail.get(key)
        if mail is not None:
            self._cancel(mail.request)

    def post(self, events: list[Event]) -> None:
        with self._changed:
            now = time.monotonic()
            # Waiting tokens all leave together: a burst disturbs the kernels less than a trickle.
            if self._next_round <= now:
                self._next_round = now + self._delay
            for event in events:
                mail = self._mail[event.request.key]
                mail.add(event, now, self._delay, self._next_round)
                self._wake_by(mail.due_at)

    def close(self) -> None:
        """Sends what is due, and waits for the thread."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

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
                closing = self._closing
                work = self._collect(time.monotonic())
            if any(relay and relay.last for _, relay in work):
                self._before_last()
            for mail, relay in work:
                self._deliver(mail, relay)

    def _collect(self, now: float) -> list[tuple[_Mail, Relay | None]]:
        """What is due. None stands for a look at whether the client has cancelled."""
        work: list[tuple[_Mail, Relay | None]] = []
        probe_seconds = max(_PROBE_SECONDS, len(self._mail) / _MOST_PROBES_A_SECOND)
        self._wake_at = math.inf
        for key, mail in list(self._mail.items()):
            if mail.due_at <= now:
                work.append((mail, mail.take()))
                if mail.ended:
                    del self._mail[key]
                    continue
                if mail.channel.needs_heartbeats:
                    mail.probed_at = now
            if mail.probed_at + probe_seconds <= now:
                work.append((mail, Relay(key) if mail.channel.needs_heartbeats else None))
                mail.probed_at = now
            self._wake_at = min(self._wake_at, mail.due_at, mail.probed_at + probe_seconds)
        return work

    def _deliver(self, mail: _Mail, relay: Relay | None) -> None:
        try:
            if relay is not None:
                mail.channel.send(relay)
            elif mail.channel.is_cancelled():
                self._cancel(mail.request)
        except Exception:
            # One broken channel must not take the others' thread with it.
            _log.exception("a response could not be sent")
            self._cancel(mail.request)
