"""Kernels want the inputs that share a scale side by side, which a file may have anywhere."""

from collections.abc import Sequence

import numpy as np

from headrace.errors import InvalidOptionError
from headrace.ops.grouped import Array, Grouped

_UNIT = 32
_BLOCK_SIZES = (256, 128, 64, _UNIT)


def orders_of(weights: Sequence[Grouped]) -> list[Array | None]:
    """For each, the input at each place or -1 for padding, all equally long. None is as it is."""
    orders = [_sorted_by_block(weight) for weight in weights]
    if all(np.array_equal(order, np.arange(len(weights[0].inputs))) for order in orders):
        return [None] * len(orders)
    depth = max(map(len, orders))
    return [np.pad(order, (0, depth - len(order)), constant_values=-1) for order in orders]


def _sorted_by_block(weight: Grouped) -> Array:
    inputs, group = np.array(weight.inputs), weight.scheme.codes.group
    keys = inputs // group if weight.scheme.has_factors else weight.blocks[inputs]
    counts = np.unique(keys, return_counts=True)[1]
    padding = -counts % group
    order = np.full(-(-(len(inputs) + padding.sum()) // _UNIT) * _UNIT, -1)
    places = np.arange(len(inputs)) + (padding.cumsum() - padding).repeat(counts)
    order[places] = np.argsort(keys, kind="stable")
    return order


def sources_of(weight: Grouped, order: Array | None) -> Array:
    """The file's input at each place. Padding repeats the one before, and is multiplied by zero."""
    sources = np.array(weight.inputs)
    if order is not None:
        sources = sources[order[np.maximum.accumulate(np.arange(len(order)) * (order >= 0))]]
    return sources


def block_size(blocks: Array) -> int:
    for size in _BLOCK_SIZES:
        if np.array_equal(blocks, blocks[::size].repeat(size)[: len(blocks)]):
            return size
    raise InvalidOptionError(
        f"tensor_parallel_size cuts quantized weights within a run of {_UNIT} inputs;"
        " use another size"
    )
