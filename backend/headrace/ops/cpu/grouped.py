"""Packs grouped weights for the kernels, which want the inputs of a block side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.errors import InvalidOptionError
from headrace.ops.cpu.native import PANEL_COLUMNS, native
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


def pack_grouped(processor: Any, kind: str, weight: Grouped, order: Array | None, bias: Any) -> Any:
    scheme, sources = weight.scheme, np.array(weight.inputs)
    if order is not None:  # padding repeats the input before it, and is multiplied by zero
        sources = sources[order[np.maximum.accumulate(np.arange(len(order)) * (order >= 0))]]
    blocks = weight.blocks[sources]
    size = _block_size(blocks)
    scaling = native.Scaling(
        native.Float[scheme.type], size, native.Shift[scheme.shift], scheme.has_factors
    )
    listed = [] if order is None else order.tolist()
    matrix = processor.grouped(kind, scaling, weight.outputs, len(weight.inputs), listed, bias)
    is_whole = order is None and len(sources) == len(weight.blocks)
    groups = sources[:: scheme.codes.group] // scheme.codes.group
    columns = (None if is_whole else sources, blocks[::size], blocks[::size], groups, groups)
    for rows in weight.pieces(PANEL_COLUMNS):
        arrays = list(map(_bytes_of, weight.read(rows), columns))
        processor.fill(matrix, int(rows[0]), arrays)
    return matrix


def _block_size(blocks: Array) -> int:
    for size in _BLOCK_SIZES:
        if np.array_equal(blocks, blocks[::size].repeat(size)[: len(blocks)]):
            return size
    raise InvalidOptionError(
        f"tensor_parallel_size cuts quantized weights within a run of {_UNIT} inputs;"
        " use another size"
    )


def _bytes_of(array: Array | None, columns: Array | None) -> Array | None:
    if array is None:
        return None
    return np.ascontiguousarray(array if columns is None else array.take(columns, 1)).view(np.uint8)
