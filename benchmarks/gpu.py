"""The one command for a GPU: checks the kernels, measures the device, and runs an 8B model's shape.

It needs no network, server or compiled extension, and runs from a bare checkout.
"""

import argparse
import faulthandler
import logging
import os
import sys
import time
import traceback
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_MOST_SECONDS = 470
_USUAL = ("checks", "attention", "stream", "batch", "prompt")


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

    from benchmarks.gpu_parts import checks, speed
    from benchmarks.gpu_parts.sizes import FULL, TOY
    from headrace.engine.startup.backend import find_gpu
    from headrace.errors import HeadraceError

    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    try:
        device = find_gpu()
    except HeadraceError as error:
        sys.exit(f"{error}\nWith no GPU, --toy runs this at toy size.")
    started, parts, sizes = (
        time.monotonic(),
        arguments.parts or _USUAL,
        TOY if arguments.toy else FULL,
    )
    print(f"{device.name}, sm_{device.capability[0]}{device.capability[1]}", flush=True)
    if not arguments.toy:
        faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    if "checks" in parts and not checks.all_pass(device, sizes):
        sys.exit("A check failed, so nothing was timed.")
    failed = []
    if timed := [part for part in parts if part != "checks"]:
        bench = speed.Bench(device, sizes)
        for part in timed:
            try:
                getattr(bench, part)()
            except Exception:  # time on a GPU is dear, so the other parts still run
                traceback.print_exc()
                failed.append(part)
    print(f"Done in {time.monotonic() - started:.0f} s")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
