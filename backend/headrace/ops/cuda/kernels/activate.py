"""An activation, times its gate's partner if it has one."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.interface import Activation

_COLUMNS = 1024


def activate(x: Tensor, kind: Activation, gated: bool) -> Tensor:
    width = x.shape[1] // (1 + gated)
    out = x.new_empty(len(x), width)
    _activate[len(x), triton.cdiv(width, _COLUMNS)](x, out, width, kind == "silu", gated, _COLUMNS)
    return out


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    SILU: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, source = column < width, x + token * width * (2 if GATED else 1) + column
    gate = tl.load(source, inside, 0).to(tl.float32)
    # GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
    steep = gate if SILU else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    result = gate * tl.sigmoid(steep)
    if GATED:
        result *= tl.load(source + width, inside, 0).to(tl.float32)
    tl.store(out + token * width + column, result, inside)
