"""The errors that users see. Each message says what is wrong and what to do about it."""

import difflib
import re
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

SHUTTING_DOWN = "the server is shutting down"
# Codes, by which a program tells one refusal from another.
OVERLOADED = "overloaded"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
MODEL_NOT_FOUND = "model_not_found"

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class HeadraceError(Exception):
    """Base of all errors that Headrace raises on purpose."""


class InvalidOptionError(HeadraceError, ValueError):
    """An option has a value that cannot work."""


class InvalidRequestError(HeadraceError, ValueError):
    """A request is refused. No other request is affected."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code

    def within(self, where: str) -> "InvalidRequestError":
        return InvalidRequestError(f"{where}: {self}", self.field, self.code)


class OverloadedError(HeadraceError):
    """A request is refused for lack of room, and may be sent again."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the server is overloaded: {reason}; try again shortly")


class GraphError(HeadraceError):
    """A CUDA graph could not be recorded."""


class ModelError(HeadraceError):
    """A model cannot be found, read or run."""


class NotTunedError(ModelError):
    """The tuned decoder cannot run a model, though transformers' modules may. It says why."""


class EngineError(HeadraceError):
    """An accepted request failed through no fault of its own."""


class ExportError(HeadraceError):
    """An export could not be written. Whatever was in its place is unharmed."""


class LaunchError(HeadraceError):
    """Triton cannot be started, or has stopped."""


def brief(value: object) -> str:
    """Quotes a user's value: escaped, on one line, and cut if it is long."""
    return _BRIEF.repr(value)


def did_you_mean(name: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    close = difflib.get_close_matches(name[:100], known, n=1, cutoff=cutoff)
    return f"did you mean {close[0]}?" if close else None


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def tagged(message: str, code: str | None = None, field: str | None = None) -> str:
    """Triton carries only an error's text, so what a program needs comes at its end."""
    tags = [f"code={code}"] * bool(code) + [f"field={field}"] * bool(field)
    return f"{message} [{' '.join(tags)}]" if tags else message


def field_of(subject: str) -> str | None:
    """`messages` for the path `messages[0].role`, and None for a subject in words."""
    path = re.fullmatch(r"(\w+)\S*", subject)
    return path[1] if path else None


def bad_field(name: str, value: object, wanted: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is {brief(value)}; it must be {wanted}", field_of(name))


@contextmanager
def about(field: str) -> Iterator[None]:
    """Any refusal from within is of this field of the request."""
    try:
        yield
    except InvalidRequestError as error:
        error.field = field
        raise


@contextmanager
def about_the_draft_model(name: str) -> Iterator[None]:
    """Keeps its errors from reading as if they were about the main model."""
    try:
        yield
    except (InvalidOptionError, ModelError) as error:
        raise type(error)(f"speculative is {name!r}, which cannot draft: {error}") from error


@contextmanager
def about_the_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"the adapter {brief(name)} cannot be used: {error}") from error
