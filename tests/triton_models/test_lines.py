"""The outbox and a detokenizer's end of a line, over a real socket. The test plays the ensemble."""

import queue
import threading

import pytest

from headrace import SamplingParams
from headrace.engine.request import Request
from headrace.triton_models.transport import lines
from headrace.triton_models.transport import outbox as outbox_module
from headrace.triton_models.transport.line_end import LineEnd
from headrace.triton_models.transport.outbox import Outbox
from headrace.triton_models.transport.relay import Heard
from headrace.triton_models.transport.stream_delay import StreamDelay
from tests.support.triton import wait_for
from tests.triton_models.test_outbox import token


class Stream:
    """One call, as the engine has it and as the detokenizer does."""

    is_relayed = has_line = True
    has_ticket = False

    def __init__(self, outbox):
        self.outbox, self.request = outbox, Request([1], SamplingParams())
        self.key, self.cancelled = self.request.key, threading.Event()
        self.passed_on, self.taken, self.may_take = queue.Queue(), queue.Queue(), threading.Event()
        self.may_take.set()
        outbox.open(self.request, self, stream=True)
        self.first_heartbeat, _ = self.passed_on.get(timeout=30)

    def complete(self, relay):
        relay.call = "" if relay.last else self.key

    def pass_on(self, relay, closes):
        self.passed_on.put((relay, closes))

    def cancel(self):
        self.cancelled.set()

    def take(self, relay):
        self.taken.put(relay)
        return self.may_take.wait()

    def attach(self):
        assert self.first_heartbeat.is_first
        self.end = LineEnd(self.first_heartbeat.line, lambda: None)
        self.end.keep(self.key, self)
        self.end.reply(Heard(self.key, is_first=True))
        return self

    def post(self, token_id, last=False):
        self.outbox.post(token(self.request, token_id, last))

    def next_ids(self):
        return self.taken.get(timeout=30).parts[0].token_ids

    def assert_gets_nothing(self):
        with pytest.raises(queue.Empty):
            self.taken.get(timeout=0.1)


@pytest.fixture
def outbox(monkeypatch):
    monkeypatch.setattr(outbox_module, "_PROBE_SECONDS", 3600)
    box = Outbox(StreamDelay(0, 0), cancel=lambda _: None, before_last=lambda: None)
    yield box
    box.close()


def test_tokens_wait_for_their_line_and_the_ensemble_carries_none(outbox):
    stream = Stream(outbox)
    stream.post(1, last=True)
    stream.assert_gets_nothing()
    assert outbox.is_busy
    assert stream.attach().next_ids() == [1]
    assert stream.passed_on.get_nowait() == (None, True) and stream.passed_on.empty()
    wait_for(lambda: not outbox.is_busy and not stream.end.is_busy)


def test_tokens_merge_on_a_full_line_alone_and_no_last_one_waits(outbox, monkeypatch):
    monkeypatch.setattr(lines, "WINDOW", 1)
    slow, other = Stream(outbox).attach(), Stream(outbox).attach()
    slow.may_take.clear()
    slow.post(1)
    assert slow.next_ids() == [1]
    for token_id in (2, 3, 4):
        slow.post(token_id)
        other.post(token_id)
        assert other.next_ids() == [token_id]
    slow.post(5, last=True)
    assert slow.passed_on.get(timeout=30) == (None, True)
    slow.may_take.set()
    assert slow.next_ids() == [2, 3, 4, 5]


def test_the_last_relay_waits_for_a_heartbeat_that_is_on_its_way(outbox, monkeypatch):
    monkeypatch.setattr(outbox_module, "_PROBE_SECONDS", 0.01)
    stream = Stream(outbox).attach()
    heartbeat, _ = stream.passed_on.get(timeout=30)
    stream.post(1, last=True)
    stream.assert_gets_nothing()
    assert not heartbeat.is_first and stream.passed_on.empty()
    LineEnd(heartbeat.line, lambda: None).reply(Heard(stream.key, is_cancelled=True))
    assert stream.next_ids() == [1] and stream.cancelled.is_set()


def test_a_call_whose_heartbeat_is_lost_ends_with_an_error(outbox, monkeypatch):
    monkeypatch.setattr(lines, "PATIENCE_SECONDS", 0.05)
    stream = Stream(outbox)
    stream.post(1, last=True)
    relay, closes = stream.passed_on.get(timeout=30)
    assert closes and relay.error[0] == "UNAVAILABLE"
    assert stream.attach().taken.get(timeout=30).error == [*relay.error]


def test_the_detokenizer_ends_its_answers_when_the_engine_goes():
    outbox = Outbox(StreamDelay(0, 0), cancel=lambda _: None, before_last=lambda: None)
    stream = Stream(outbox).attach()
    stream.post(1)
    assert stream.next_ids() == [1]
    outbox.close()
    assert stream.taken.get(timeout=30).error == ("UNAVAILABLE", "the engine has stopped")
