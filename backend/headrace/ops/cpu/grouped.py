"""Packs grouped weights for the kernels."""

from typing import Any

import numpy as np

from headrace.ops.cpu.native import PANEL_COLUMNS, native
from headrace.ops.grouped import Array, Grouped
from headrace.ops.grouped_order import block_size, sources_of


def pack_grouped(processor: Any, kind: str, weight: Grouped, order: Array | None, bias: Any) -> Any:
    scheme, sources = weight.scheme, sources_of(weight, order)
    blocks = weight.blocks[sources]
    size = block_size(blocks)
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


def _bytes_of(array: Array | None, columns: Array | None) -> Array | None:
    if array is None:
        return None
    return np.ascontiguousarray(array if columns is None else array.take(columns, 1)).view(np.uint8)
