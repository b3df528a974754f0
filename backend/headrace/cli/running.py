"""What `serve` and `gateway` share."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from headrace.launch.addresses import exposure_warning
from headrace.options import ServerOptions


class Terminated(KeyboardInterrupt):
    """SIGTERM has come. Unlike Ctrl-C, it lets open requests finish."""


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the draining short
    raise Terminated


def interrupt_on_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def warn_if_exposed(options: ServerOptions) -> None:
    if warning := exposure_warning(options):
        show(warning)


def drain_deadline(options: ServerOptions) -> float:
    show(f"Stopping: open requests have {options.drain_seconds} s to finish")
    return time.monotonic() + options.drain_seconds


def curl(options: ServerOptions, url: str, body: str) -> str:
    header = ' -H "Authorization: Bearer $HEADRACE_API_KEY"' if options.api_key else ""
    return f"curl {url}{header} -d '{body}'"


def show(text: str) -> None:
    try:
        sys.stdout.write(text + "\n")
        sys.stdout.flush()
    except OSError:  # the log's reader has gone, which is no reason to stop serving
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
