"""Faults of Triton that Headrace works around. All were seen in 2.51, the only version that has
run. They apply on every version, since none is known to be fixed and none does harm.

These have their remedy elsewhere:

- It crashes on a large form or a deeply nested body, and wraps integers: gateway/triton_bodies.py.
- It leaks for an HTTP call that is cut off: `Pipeline.see_through` in the gateway.
- It leaves a request lying in a bounded queue: transport/waker.py.
- It leaks for a cancel after a last response, and can crash on the header `triton_grpc_error`:
  headrace_client/wire.py.
"""

import re
import threading
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from headrace.system.allocator import keep_for_ever
from headrace_client import ClientError

_KEEP_SECONDS = 10
_kept: deque[tuple[float, Any]] = deque()
_keeping = threading.Lock()
_STATUSES = {"INVALID_ARGUMENT": 400, "INTERNAL": 500, "UNAVAILABLE": 503, "DEADLINE_EXCEEDED": 503}
_STEP_IS_DOWN = re.compile(r"Stub process '[^']*' is not healthy|Failed to process the request")


def is_safe_to_send(name: str, array: Any, wanted: Collection[str]) -> bool:
    """It frees an output that nobody asked for without holding the GIL. And its HTTP endpoint leaks
    80 bytes for an empty one, which the log probabilities would be in every token's response.
    """
    is_in_vain = not array.size and name in ("output_log_probs", "prompt_log_probs")
    return name in wanted and not is_in_vain


def keep_for_a_while(responses: Any) -> None:
    """It lets go of a finished call's responses on a thread that lacks the GIL, and corrupts the
    heap if it was the last to hold them. Freed as Python ends, they abort or hang the process.
    """
    with _keeping:
        if not _kept:
            keep_for_ever(_kept)
        now = time.monotonic()
        _kept.append((now, responses))
        while _kept[0][0] < now - _KEEP_SECONDS:
            _kept.popleft()


def true_status(error: ClientError, given: int) -> int:
    """On /generate it answers 400 for every error of a model, and for a step that is gone."""
    if error.status == "UNKNOWN" and _STEP_IS_DOWN.search(str(error)):
        return 503
    return _STATUSES.get(error.status, given)
