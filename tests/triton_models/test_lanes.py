import threading

import pytest

from headrace.errors import OverloadedError
from headrace.triton_models.lanes import Lanes


def test_a_full_lane_refuses_and_leaves_the_other_free():
    lanes, may_end, has_run = Lanes(), threading.Event(), threading.Event()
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
