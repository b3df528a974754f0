"""The compiled module."""

from importlib import import_module
from typing import Any

from headrace.step import BLOCK_TOKENS

native: Any = import_module("headrace.ops.cpu._native")
assert native.BLOCK_TOKENS == BLOCK_TOKENS
# As in csrc/kernels.h.
PANEL_COLUMNS, MAX_LANES, RANK_UNIT = 32, 16, 4
