"""What `serve` and `gateway` share."""

import signal
import sys

from headrace.launch.addresses import exposure_warning
from headrace.options import ServerOptions


def interrupt_on_signals() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def warn_if_exposed(options: ServerOptions) -> None:
    if warning := exposure_warning(options):
        show(warning)


def curl(options: ServerOptions, url: str, body: str) -> str:
    header = ' -H "Authorization: Bearer $HEADRACE_API_KEY"' if options.api_key else ""
    return f"curl {url}{header} -d '{body}'"


def show(text: str) -> None:
    sys.stdout.write(text + "\n")
    sys.stdout.flush()
