"""Keeps a bounded queue of Triton's moving.

Only Triton itself can refuse a flood as fast as it comes. But once its queue has a bound, a request
that arrives while the model is at work lies there until the next one, or for half a second. So
after the work, this looks at the queue's length, and if need be sends that next request.

The length is among Triton's metrics. Only `headrace serve` knows where those are, so only there is
the queue bounded.
"""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPException

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from headrace.system import local_http
from headrace.triton_models.contracts.tensors import HEALTH_CHECK, INPUT_IDS, METRICS_VARIABLE
from headrace.triton_models.transport.asking import ask
from headrace.triton_models.transport.errors import Failure

# A look takes a millisecond or two. The late one is for a burst, in which Triton may be slow to
# take the answers; and it is the only one while requests are being refused anyway.
_SOON, _LATE = 0.002, 0.03
_WAITING = "nv_inference_pending_request_count"


class Waker:
    def __init__(self, model: str, output: str) -> None:
        self._model, self._output = model, output
        self._has_worked = threading.Event()
        self._is_working = self._is_closed = self.is_refusing = False
        self._is_burst, self._worked_at = False, 0.0
        # More than one, since such a request may be left lying too.
        self._senders = ThreadPoolExecutor(4, "headrace-waker")
        if address := os.environ.get(METRICS_VARIABLE):
            threading.Thread(target=self._run, args=[address], daemon=True).start()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._is_working, self._is_burst = True, time.monotonic() < self._worked_at + _LATE
        try:
            yield
        finally:
            self._is_working, self._worked_at = False, time.monotonic()
            self._has_worked.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_worked.set()
        self._senders.shutdown(wait=False, cancel_futures=True)

    def _run(self, address: str) -> None:
        while self._has_worked.wait() and not self._is_closed:
            self._has_worked.clear()
            for pause in [_LATE] if self.is_refusing else [_SOON, _LATE][: 1 + self._is_burst]:
                if self._has_worked.wait(pause) or self._is_working:
                    break
                if self._is_anything_waiting(address):
                    self._senders.submit(self._send)

    def _is_anything_waiting(self, address: str) -> bool:
        try:
            lines = local_http.get(address, "/metrics", 1).splitlines(keepends=True)
        except (OSError, HTTPException):
            return False
        # Only those lines, since parsing them all would take longer than the look.
        families = text_string_to_metric_families(
            "".join(x for x in lines if x.startswith(_WAITING))
        )
        return any(s.value for f in families for s in f.samples if s.labels["model"] == self._model)

    def _send(self) -> None:
        inputs = {INPUT_IDS.name: np.zeros((1, 1), np.int32)}
        with suppress(Failure):
            list(ask(self._model, inputs, [self._output], parameters={HEALTH_CHECK: True}))
