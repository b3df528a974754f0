"""How the kernels find a token's block. A kernel can read only globals that are constexpr."""

import triton
import triton.language as tl

from headrace import step
from headrace.ops.cuda import metadata

BLOCK = tl.constexpr(step.BLOCK_TOKENS)
POSITION, ROW = tl.constexpr(metadata.POSITION), tl.constexpr(metadata.ROW)
# None of these may lead to a second compilation, in the middle of serving.
TABLE_ARGUMENTS = ["fields", "group", "table_rows", "table_width"]


@triton.jit
def table_entry(position: tl.tensor, table_width: tl.tensor) -> tl.tensor:
    """As `step.table_entry`."""
    index = position // BLOCK
    return tl.where(index == 0, 0, 1 + (index - 1) % tl.maximum(table_width - 1, 1))
