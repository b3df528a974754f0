"""Every failure with its status, in OpenAI's shape or in Triton's."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from headrace.errors import OVERLOADED, InvalidRequestError, OverloadedError, bad_field, tagged
from headrace_client import ClientError

_log = logging.getLogger(__name__)
# Any other is Triton's own word that it, or a step, cannot serve.
_STATUSES = {"UNAUTHENTICATED": 502, "INTERNAL": 500, "DEADLINE_EXCEEDED": 504}
# Where Triton's routes have another status than OpenAI's.
_IN_TRITON = {401: 403, 429: 503}
_STATUS_NAMES = {400: "INVALID_ARGUMENT: ", 500: "INTERNAL: ", 503: "UNAVAILABLE: "}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def for_openai(self) -> tuple[int, dict[str, Any]]:
        kind = "invalid_request_error" if self.status < 429 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return self.status, {"error": error}

    def for_triton(self) -> tuple[int, dict[str, Any]]:
        status = _IN_TRITON.get(self.status, self.status)
        text = _STATUS_NAMES.get(status, "") + tagged(str(self), self.code, self.param)
        return status, {"error": text}


def refusal(field: str, value: Any, wanted: str) -> ApiError:
    return ApiError(str(bad_field(field, value, wanted)), field)


def from_triton(error: ClientError, field_names: Mapping[str, str]) -> ApiError:
    """`field_names` has the request's own name for each of the ensemble's inputs."""
    if error.code == OVERLOADED:
        return ApiError(str(error), status=429, code=OVERLOADED)
    if error.status != "INVALID_ARGUMENT":
        return ApiError(str(error), status=_STATUSES.get(error.status, 503))
    message, param = str(error), field_names.get(error.field or "")
    if error.field and param:
        message = re.sub(rf"\b{error.field}\b", param, message, count=1)
    return ApiError(message, param, code=error.code)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequestError):
        return ApiError(str(error), error.field, code=error.code)
    if isinstance(error, OverloadedError):
        return ApiError(str(error), status=429, code=OVERLOADED)
    _log.error("the gateway failed on a request", exc_info=error)
    return ApiError("the gateway failed on this request; its log says why", status=500)
