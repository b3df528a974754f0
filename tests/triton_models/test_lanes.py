import threading

import pytest

from headrace.errors import OverloadedError
from headrace.triton_models.transport.lanes import Lanes


def test_a_full_lane_refuses_and_leaves_the_other_free():
    lanes, may_end, has_run = (
        Lanes([2**19], 1, "long prompts wait"),
        threading.Event(),
        threading.Event(),
    )
    try:
        for _ in range(8):
            lanes.submit(2**23, may_end.wait)
        with pytest.raises(OverloadedError, match="too many long prompts"):
            lanes.submit(2**20, may_end.wait)
        lanes.submit(2**15, has_run.set)
        assert has_run.wait(60) and lanes.is_busy
    finally:
        may_end.set()
        lanes.close()
    assert not lanes.is_busy


def test_shorter_work_passes_longer_work_in_its_lane():
    lanes, has_begun, may_end = Lanes([], 1, "wait"), threading.Event(), threading.Event()
    lanes.submit(1, lambda: (has_begun.set(), may_end.wait()))
    assert has_begun.wait(60)
    order = []
    for size in (2**22, 2**23, 2**15):
        lanes.submit(size, lambda size=size: order.append(size))
    may_end.set()
    lanes.close()
    assert order == [2**15, 2**22, 2**23]
