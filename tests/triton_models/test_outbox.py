import queue
import threading

import pytest

from headrace import SamplingParams
from headrace.engine.request import Abort, Finish, Request, Token
from headrace.options import EngineOptions
from headrace.step import Sample
from headrace.triton_models.transport.outbox import Outbox
from headrace.triton_models.transport.stream_delay import StreamDelay


class Channel:
    is_relayed = has_line = False

    def __init__(self):
        self.sent, self.open = queue.Queue(), threading.Event()
        self.open.set()

    def send(self, relay):
        self.sent.put(relay)
        self.open.wait()

    def is_cancelled(self):
        return False

    def next_relay(self):
        """Heartbeats aside."""
        while not (relay := self.sent.get(timeout=30)).parts:
            pass
        return relay

    def next_ids(self):
        return self.next_relay().parts[0].token_ids


@pytest.fixture
def opened():
    boxes = []

    def open_box(delay, stream=True):
        boxes.append(
            Outbox(StreamDelay(delay, delay), cancel=lambda _: None, before_last=lambda: None)
        )
        request, channel = Request([1], SamplingParams()), Channel()
        boxes[-1].open(request, channel, stream)
        return boxes[-1], request, channel

    yield open_box
    for box in boxes:
        box.close()


def token(request, token_id, last=False):
    return [Token(request, 0, Sample(token_id), Finish("length") if last else None, last)]


def test_tokens_merge_while_a_send_blocks_and_posting_never_waits(opened):
    outbox, request, channel = opened(0)
    channel.open.clear()
    outbox.post(token(request, 1))
    assert channel.next_ids() == [1]
    for token_id in (2, 3, 4):
        outbox.post(token(request, token_id))
    channel.open.set()
    assert channel.next_ids() == [2, 3, 4]


def test_the_first_and_the_last_token_do_not_wait_for_the_delay(opened):
    outbox, request, channel = opened(3600)
    outbox.post(token(request, 1))
    assert channel.next_ids() == [1]
    outbox.post(token(request, 2))
    with pytest.raises(queue.Empty):
        channel.sent.get(timeout=0.1)
    outbox.post(token(request, 3, last=True))
    assert channel.next_ids() == [2, 3]


def test_a_waiting_token_goes_out_though_no_other_comes(opened):
    outbox, request, channel = opened(0.05)
    for token_id in (1, 2):
        outbox.post(token(request, token_id))
        assert channel.next_ids() == [token_id]


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_follows_a_streams_tokens_and_replaces_a_single_answer(opened, stream):
    outbox, request, channel = opened(0, stream)
    outbox.post([*token(request, 1), Abort(request, "error", "broken")])
    relay = channel.sent.get(timeout=30)
    assert (len(relay.parts), relay.error, relay.last) == (stream, ("INTERNAL", "broken"), True)


@pytest.mark.parametrize(
    ("given", "shares_cores", "delays"),
    [
        ({}, True, [0.05, 0.1, 0.2]),
        ({}, False, [0.05] * 3),
        ({"stream_delay_ms": 0}, True, [0] * 3),
        ({"target_itl_ms": 80}, True, [0.05] * 3),
    ],
)
def test_only_streams_that_crowd_the_kernels_wait_longer(monkeypatch, given, shares_cores, delays):
    monkeypatch.setattr("headrace.system.resources.usable_cores", lambda: 2)
    delay = StreamDelay.of(EngineOptions(**given), shares_cores)
    assert [delay.seconds(streams) for streams in (1, 8, 500)] == pytest.approx(delays)
