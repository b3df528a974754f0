import os
import sys


def keep_torch_out() -> None:
    """Stops transformers from importing torch, which costs 230 MB and seconds for nothing.

    It makes torch unimportable, so it is only for a process of our own that never computes.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
