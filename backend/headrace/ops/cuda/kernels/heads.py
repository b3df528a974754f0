"""Tiles whose rows are heads: how they are loaded, turned and mixed."""

import triton
import triton.language as tl


@triton.jit
def load_heads(
    heads: tl.tensor, wanted: tl.tensor, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    dim = tl.arange(0, DIMS)[None, :]
    if wanted is not None:
        tile = tl.load(heads + dim, wanted[:, None] & (dim < HEAD_DIM), 0)
    elif HEAD_DIM < DIMS:
        tile = tl.load(heads + dim, dim < HEAD_DIM, 0)
    else:
        tile = tl.load(heads + dim)
    return tile


@triton.jit
def turned(
    heads: tl.tensor,
    angles: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """`angles` points at cosines, and their sines follow."""
    tile, dim = load_heads(heads, None, HEAD_DIM, DIMS), tl.arange(0, DIMS)[None, :]
    partners = tl.load(heads + (dim + HALF) % (2 * HALF), dim < 2 * HALF, 0)
    sin = tl.load(angles + dim % HALF + HALF) * tl.where(dim < HALF, -1, 1)
    cos = tl.where(dim < 2 * HALF, tl.load(angles + dim % HALF), 1)
    return (tile * cos + partners * sin).to(tile.dtype)


@triton.jit
def facing_sinks(
    heads: tl.tensor,
    rotation: tl.tensor,
    token: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """The queries, turned back to where they stand against the sinks."""
    if rotation is None:
        queries = load_heads(heads, None, HEAD_DIM, DIMS)
    else:
        queries = turned(heads, rotation + (token[:, None] * 4 + 2) * HALF, HEAD_DIM, DIMS, HALF)
    return queries


@triton.jit
def mixed(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """As `rounding.hadamard`, in float32. With a size of 0, the tile stays as it is."""
    if SIZE > 0:
        SIDE: tl.constexpr = max(SIZE, 16)
        row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
        common = row & column & (SIZE - 1)
        parity = common ^ common >> 4
        parity ^= parity >> 2
        signs = tl.where(row // SIZE == column // SIZE, 1 - 2 * ((parity ^ parity >> 1) & 1), 0)
        runs = tl.reshape(tile, (tile.numel // SIDE, SIDE))
        sums = tl.dot(runs, signs.to(tl.float32).to(tile.dtype), input_precision="ieee")
        tile = tl.reshape(sums, tile.shape) * SIZE**-0.5
    return tile
