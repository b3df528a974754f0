"""Speed measurements. docs/performance.md has the method and the current figures."""

import os

# These measure the CPU path, on a machine with a GPU too. Those for a GPU bring their own back end.
os.environ.setdefault("HEADRACE_DEVICE", "cpu")
