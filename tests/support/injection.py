"""Runs inside Triton's engine process. faults.py is the test's side."""

import math
import threading
from pathlib import Path

from headrace.errors import ModelError


def inject(engine, file):
    file, forward, schedule = Path(file), engine.runner.forward, engine.scheduler.schedule

    def is_due(fault):
        due = file.exists() and file.read_text() == fault
        if due:
            file.unlink()
        return due

    def faulty_forward(batch):
        if is_due("raise"):
            raise RuntimeError("a kernel failed")
        if is_due("allocate"):
            bytearray(2**60)
        if is_due("hang"):
            threading.Event().wait()
        logits = forward(batch)
        if is_due("nan"):
            logits[0] = math.nan
        return logits

    def faulty_schedule():
        if is_due("die"):
            raise SystemExit("the thread was told to end")
        return schedule()

    if file.exists() and file.read_text() == "never load":
        raise ModelError("the weights have gone")
    engine.runner.forward, engine.scheduler.schedule = faulty_forward, faulty_schedule
