"""The one command for a GPU: checks the kernels, measures the device, and runs an 8B model's shape.

It needs no network, server or compiled extension, and runs from a bare checkout.
"""

import argparse
import faulthandler
import logging
import os
import sys
import threading
import time
import traceback
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_MOST_SECONDS = 470
_USUAL = ("checks", "attention", "stream", "batch", "mixed", "quantized", "prompt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(_USUAL)}, million; by default all but million"
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes, under the interpreter")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*_USUAL, "million"}:
        parser.error(f"there is no part {min(unknown)!r}; use {', '.join(_USUAL)} or million")
    if arguments.toy:
        os.environ["TRITON_INTERPRET"] = "1"  # read as the kernels are imported
    sys.path[:1] = [str(_ROOT), str(_ROOT / "backend")]

    from benchmarks.gpu_parts import checks, report, speed
    from benchmarks.gpu_parts.sizes import FULL, TOY
    from headrace.engine.startup.backend import find_gpu
    from headrace.errors import HeadraceError, first_line

    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    try:
        device = find_gpu()
    except HeadraceError as error:
        sys.exit(f"{error}\nWith no GPU, --toy runs this at toy size.")
    started, sizes, failed = time.monotonic(), TOY if arguments.toy else FULL, False
    bench = cache(lambda: speed.Bench(device, sizes))

    def give_up() -> None:
        faulthandler.dump_traceback()
        report.show(f"FAILED: the time ran out in the part {part}")
        report.print_report(device, time.monotonic() - started)
        os._exit(1)

    timer = threading.Timer(_MOST_SECONDS, give_up)
    timer.daemon = True
    if not arguments.toy:
        timer.start()
    for part in arguments.parts or _USUAL:
        try:
            if part != "checks":
                getattr(bench(), part)()
            elif not checks.all_pass(device, sizes):
                raise ArithmeticError("a check failed, so nothing was timed")
        except Exception as error:  # time on a GPU is dear, so the other timed parts still run
            traceback.print_exc()
            report.show(f"FAILED: {part}: {type(error).__name__}: {first_line(error)}")
            failed = True
            if part == "checks":
                break
    timer.cancel()
    report.print_report(device, time.monotonic() - started)
    sys.exit(failed)


if __name__ == "__main__":
    main()
