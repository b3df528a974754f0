"""The errors that users see. Each message says what is wrong and what to do about it."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

SHUTTING_DOWN = "the server is shutting down"
# The gateway knows an overload by these first words.
OVERLOADED = "the server is overloaded"

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class HeadraceError(Exception):
    """Base of all errors that Headrace raises on purpose."""


class InvalidOptionError(HeadraceError, ValueError):
    """An option has a value that cannot work."""


class InvalidRequestError(HeadraceError, ValueError):
    """A request is refused. No other request is affected."""


class OverloadedError(HeadraceError):
    """A request is refused for lack of room, and may be sent again."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{OVERLOADED}: {reason}; try again shortly")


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


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def bad_field(name: str, value: object, wanted: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is {brief(value)}; it must be {wanted}")


@contextmanager
def about_the_draft_model(name: str) -> Iterator[None]:
    """Keeps its errors from reading as if they were about the main model."""
    try:
        yield
    except (InvalidOptionError, ModelError) as error:
        raise type(error)(f"speculative is {name!r}, which cannot draft: {error}") from error
