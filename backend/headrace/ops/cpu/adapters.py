"""Adapters in the layout of csrc/adapters.h."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.ops.adapters import AdapterSlots, PackedAdapter, Site, Update
from headrace.ops.cpu.native import MAX_LANES, PANEL_COLUMNS, RANK_UNIT, native
from headrace.ops.grouped import Array
from headrace.ops.interface import Packed
from headrace.step import Columns

_CACHE_LINE = 64


class CpuSlots(AdapterSlots):
    def __init__(self, processor: Any, sites: Sequence[Site], count: int, halves: bool) -> None:
        self._processor, self._halves = processor, halves
        self._slots = native.adapter_slots(count, [(sum(s.sections), s.inputs) for s in sites])

    def site(self, index: int) -> Packed:
        return native.AdaptedSite(self._slots, index, Columns._fields.index("adapter"))

    def fill(self, slot: int, adapter_id: int, adapter: PackedAdapter) -> None:
        table = adapter.table.reshape(-1, 5)
        places, scales = table[:, :4].tolist(), table[:, 4].view(np.float64).tolist()
        self._processor.fill_slot(
            self._slots, slot, adapter_id, places, scales, adapter.data, self._halves
        )


def packed(sites: Sequence[Site], updates: Sequence[Update], halves: bool) -> PackedAdapter:
    table, arrays = [], []
    for site, section, down, up, scale in updates:
        first = sum(sites[site].sections[:section])
        down, down_scale = _rounded(down, halves)
        up, up_scale = _rounded(up, halves)
        down = _padded(down, 0, RANK_UNIT, MAX_LANES)
        up = _padded(up, first % PANEL_COLUMNS, PANEL_COLUMNS, RANK_UNIT)
        rank, panels = len(down), len(up) // PANEL_COLUMNS
        arrays.append(down.reshape(rank // RANK_UNIT, RANK_UNIT, -1, MAX_LANES).swapaxes(1, 2))
        arrays.append(up.reshape(panels, PANEL_COLUMNS, rank).swapaxes(1, 2))
        bits = np.float64(scale * down_scale * up_scale).view(np.int64)
        table.append([site, first // PANEL_COLUMNS, panels, rank, bits])
    size = sum(array.nbytes for array in arrays)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    data, start = memory[-memory.ctypes.data % _CACHE_LINE :][:size], 0
    for array in arrays:
        data[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        start += array.nbytes
    return PackedAdapter(np.array(table, np.int64), data)


def _rounded(weights: Array, halves: bool) -> tuple[Array, float]:
    """Scaled by a power of two, since trained ones are often too small for float16."""
    if not halves:
        return weights, 1.0
    exponent = math.frexp(np.abs(weights).max(initial=0))[1]
    return np.ldexp(weights, -exponent).astype(np.float16), 2.0**exponent


def _padded(weights: Array, before: int, row_unit: int, column_unit: int) -> Array:
    rows, columns = weights.shape
    after, wider = -(before + rows) % row_unit, -columns % column_unit
    return np.pad(weights, ((before, after), (0, wider))) if before or after or wider else weights
