"""Keeps users' text out of the log, and from passing for a line of it."""

import logging
import re
import sys
import traceback
from typing import Any

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class SafeFormatter(logging.Formatter):
    """Only an entry's first line starts at the margin."""

    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # another formatter may have left its own there
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], super().format(record))
        return text.replace("\n", "\n  ")

    def formatException(self, ei: Any) -> str:
        """Where it was raised, and its type. Its message may quote a prompt."""
        kind, _, trace = ei
        return "".join(traceback.format_tb(trace)) + getattr(kind, "__name__", "")


def log_to_standard_output() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(SafeFormatter())
    for name in ("headrace", "asyncio"):
        logging.getLogger(name).addHandler(handler)
    logging.getLogger("headrace").setLevel(logging.INFO)
