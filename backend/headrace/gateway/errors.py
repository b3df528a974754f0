"""Every failure in OpenAI's shape, with its status."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headrace.errors import OVERLOADED, InvalidRequestError, bad_field
from headrace_client import ClientError

_log = logging.getLogger(__name__)
_STATUSES = {"UNAUTHENTICATED": 502, "UNKNOWN": 500, "INTERNAL": 500, "DEADLINE_EXCEEDED": 504}
_SCHEMA = re.compile(r"the JSON schema .*? (cannot be used: .*)", re.DOTALL)
_OF_A_BATCH = re.compile(r"(prompt \d+: )?(\w*)(.*)", re.DOTALL)


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 429 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(field: str, value: Any, wanted: str) -> ApiError:
    return ApiError(str(bad_field(field, value, wanted)), field)


@contextmanager
def about(field: str) -> Iterator[None]:
    """Makes the engine's kind of refusal name its `param`."""
    try:
        yield
    except InvalidRequestError as error:
        raise ApiError(str(error), field) from None


def from_triton(error: ClientError, field_names: Mapping[str, str]) -> ApiError:
    """`field_names` has the request's own name for each of the ensemble's inputs."""
    if error.status == "UNAVAILABLE" and str(error).startswith(OVERLOADED):
        return ApiError(str(error), status=429, code="overloaded")
    if error.status != "INVALID_ARGUMENT":
        return ApiError(str(error), status=_STATUSES.get(error.status, 503))
    if field_names.get("guided_decoding_guide") == "tools" and (why := _SCHEMA.match(str(error))):
        # The schema that Triton saw is ours, with the user's inside it.
        return ApiError(f"the parameters of a function in tools {why[1]}", "tools")
    which, subject, rest = _OF_A_BATCH.findall(str(error))[0]
    param = field_names.get(subject)
    too_long = subject == "the" and re.match(r" prompt has \d+ tokens", rest)
    code = "context_length_exceeded" if too_long else None
    return ApiError(which + (param or subject) + rest, param, code=code)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequestError):
        return ApiError(str(error))
    _log.error("the gateway failed on a request", exc_info=error)
    return ApiError("the gateway failed on this request; its log says why", status=500)
