"""How a failure reaches a client of Triton."""

import logging
import re
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.errors import OVERLOADED, InvalidRequestError, OverloadedError, first_line, tagged
from headrace.triton_models.transport.relay import Error

_log = logging.getLogger(__name__)
# Where Triton's name for a status is not gRPC's. It reports its own time-outs in this way too.
_TRITON_CODES = {"INVALID_ARGUMENT": "INVALID_ARG", "DEADLINE_EXCEEDED": "UNAVAILABLE"}
_WITH_STATUS = re.compile(
    r".*?\b(INVALID_ARGUMENT|UNAVAILABLE|INTERNAL|CANCELLED): (.*)", re.DOTALL
)


class Failure(Exception):
    """Another model's error. Its arguments are an `Error`."""

    @classmethod
    def from_text(cls, text: str) -> "Failure":
        found = _WITH_STATUS.fullmatch(text)
        # Any other is Triton's own, about a step that is gone or frozen.
        return cls(*found.groups()) if found else cls("UNAVAILABLE", text)


def as_error(error: Exception) -> Error:
    if isinstance(error, Failure):
        return error.args[0], error.args[1]
    if isinstance(error, InvalidRequestError):
        return "INVALID_ARGUMENT", tagged(str(error), error.code, error.field)
    if isinstance(error, OverloadedError):
        return "UNAVAILABLE", tagged(str(error), OVERLOADED)
    _log.error("a request failed", exc_info=error)
    return "INTERNAL", first_line(error)


def error_response(error: Error) -> Any:
    # The status is in the text too, since a gRPC stream carries none and HTTP blurs it.
    status, message = error
    code = getattr(pb_utils.TritonError, _TRITON_CODES.get(status, status))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"{status}: {message}", code))
