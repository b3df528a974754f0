"""Sorts a model's layers into cache groups, and gives each group its share of the memory."""

import bisect
from collections.abc import Sequence

from headrace.errors import InvalidOptionError, ModelError
from headrace.models.shape import Lengths, ModelShape
from headrace.ops.interface import CacheRoom
from headrace.options import EngineOptions
from headrace.scheduling.cache_layout import (
    CacheGroup,
    CacheLayout,
    blocks_spanned,
    rolling_retention,
)
from headrace.step import BLOCK_TOKENS, Retention, blocks_for

# Hundredths of a second on a small CPU. Cutting a step below this gains no smoothness.
_LEAST_ATTENTION_MULTIPLY_ADDS = 2e9


def checked_length(options: EngineOptions, lengths: Lengths) -> int:
    if (options.max_model_len or 0) > lengths.most:
        raise InvalidOptionError(
            f"max_model_len is {options.max_model_len}, but this model runs right for"
            f" {lengths.most} positions only (see docs/models.md); give at most that"
        )
    return options.max_model_len or lengths.default


def plan_cache(
    shape: ModelShape,
    options: EngineOptions,
    sequences: int,
    chunk: int,
    block_bytes: int,
    room: CacheRoom,
) -> tuple[CacheLayout, list[int]]:
    """The layout, and each layer's group. `block_bytes` is for one layer."""
    length = checked_length(options, shape.lengths)
    # A window that no sequence can outgrow is no window.
    layer_windows = [window if window < length else 0 for window in shape.windows]
    windows = sorted(set(layer_windows))
    layers = [layer_windows.count(window) for window in windows]
    keeps = [Retention(window) if window else rolling_retention(length) for window in windows]
    useful = [sequences * blocks_spanned(keep, chunk) for keep in keeps]
    if options.kv_cache_tokens is not None and windows[0] == 0:
        useful[0] = blocks_for(options.kv_cache_tokens)  # the rest serves the prefix cache
    blocks = pool_blocks(
        options.kv_cache_tokens, useful, [count * block_bytes for count in layers], room
    )
    groups = tuple(
        CacheGroup(window, size, count * _key_cost(shape, chunk))
        for window, size, count in zip(windows, blocks, layers, strict=True)
    )
    return CacheLayout(groups, length, chunk), [windows.index(each) for each in layer_windows]


def pool_blocks(
    tokens: int | None, useful: Sequence[int], block_bytes: Sequence[int], room: CacheRoom
) -> list[int]:
    """Every group gets the same number of blocks, except that none gets more than is `useful`."""

    def size_of(blocks: int) -> int:
        return sum(min(blocks, most) * size for most, size in zip(useful, block_bytes, strict=True))

    def fitting(size: int) -> int:
        return bisect.bisect_right(range(1, max(useful) + 1), size, key=size_of)

    blocks = fitting(room.default) if tokens is None else blocks_for(tokens)
    if blocks == 0:
        raise ModelError(
            "the weights and one step leave no memory for a KV cache; use a smaller model, lower"
            " --max-num-batched-tokens or, on a GPU, raise --gpu-memory-utilization"
        )
    if size_of(blocks) > room.most:
        raise InvalidOptionError(
            f"kv_cache_tokens is {tokens}, which takes {size_of(blocks) / 1e9:.1f} GB, but"
            f" {room.most / 1e9:.1f} GB is free; give at most {fitting(room.most) * BLOCK_TOKENS}"
        )
    return [min(blocks, most) for most in useful]


def _key_cost(shape: ModelShape, step_tokens: int) -> float:
    """A step may spend as much on attention as its tokens cost in matrix products."""
    budget = max(step_tokens * shape.token_work, _LEAST_ATTENTION_MULTIPLY_ADDS)
    return 2 * shape.heads * shape.head_dim / budget
