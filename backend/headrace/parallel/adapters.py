"""Adapters over several ranks. Rank 0 reads and packs for all, so the others need no files."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from headrace.models.adapters import RankAdapters
from headrace.ops.adapters import PackedAdapter
from headrace.parallel.commands import Command
from headrace.weights.lora.reading import Lora, Sites


class SharedAdapters:
    def __init__(
        self,
        own: RankAdapters,
        sites: list[Sites],
        send: Callable[[Sequence[npt.ArrayLike]], None],
    ) -> None:
        self._own, self._sites, self._send = own, sites, send

    def pack(self, lora: Lora) -> list[PackedAdapter]:
        return [self._own.pack(lora, sites) for sites in self._sites]

    def fill(self, slot: int, adapter_id: int, packed: list[PackedAdapter]) -> None:
        for rank, (table, data) in enumerate(packed[1:], 1):
            self._send([[Command.ADAPTER, rank, slot, adapter_id], table, data.view(np.int64)])
        self._own.fill(slot, adapter_id, packed[0])
