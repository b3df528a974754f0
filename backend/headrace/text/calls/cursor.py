"""Text that is read as it arrives. A reader is a generator, which yields when it needs more."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex

from headrace.text.calls.formats import escaped

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]


class Cursor:
    def __init__(self) -> None:
        self.text, self.at = "", 0

    def match(self, *patterns: Any) -> "Reading[tuple[int, Any]]":
        """Passes the first of them that fits here, and gives its number and match; or -1."""
        for number, pattern in enumerate(patterns):
            compiled = regex.compile(pattern) if isinstance(pattern, str) else pattern
            while (found := compiled.match(self.text, self.at, partial=True)) and found.partial:
                yield
            if found:
                self.at = found.end()
                return number, found
        return -1, None

    def read_until(self, ending: str, give: Callable[[str], None]) -> "Reading[None]":
        """Passes the ending too. A new line that it starts with may be missing."""
        pattern = regex.compile(r"\n?" * ending.startswith("\n") + escaped(ending.strip()))
        while True:
            found = pattern.search(self.text, self.at, partial=True)
            give(self.text[self.at : found.start()])
            if not found.partial:
                self.at = found.end()
                return
            self.at = found.start()
            yield
