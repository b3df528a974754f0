"""What the driver's files say of NVIDIA cards, whether or not torch can use them."""

import os
from pathlib import Path

DEVICES = Path("/dev")


def card_count() -> int:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return 0 if is_hidden else len(list(DEVICES.glob("nvidia[0-9]*")))
