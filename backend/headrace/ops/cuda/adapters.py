"""Adapters on a GPU. All slots lie stacked at fixed addresses, so a graph holds any mix of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.adapters import AdapterSlots, Capacity, PackedAdapter, Site, Update
from headrace.ops.cuda.device import Gpu


class StackedSite(NamedTuple):
    sections: tuple[int, ...]
    # [section, slot, rank, input] and [output, slot, rank]
    down: Tensor
    up: Tensor
    # Of the adapter in each slot. All sites share it.
    ids: Tensor

    def add_to(self, y: Tensor, x: Tensor, has_slot: Tensor) -> None:
        """Every row meets every slot, and keeps only its own. `has_slot` is [row, slot]."""
        thin = functional.linear(x, self.down.flatten(0, 2)).unflatten(1, self.down.shape[:3])
        thin = thin.where(has_slot[:, None, :, None], 0).flatten(2)
        ups = self.up.flatten(1).split(list(self.sections))
        for part, own, up in zip(y.split(list(self.sections), 1), thin.unbind(1), ups, strict=True):
            part.addmm_(own, up.T)


class CudaSlots(AdapterSlots):
    def __init__(
        self, device: Gpu, dtype: torch.dtype, sites: Sequence[Site], capacity: Capacity
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device.torch_device)

        self._device, self._dtype = device, dtype
        self._ids = device.upload(np.full(capacity.slots, -1.0))
        # A multiple of eight keeps the products on tensor cores.
        room = capacity.slots, -(-capacity.rank // 8) * 8
        self._sites = [
            StackedSite(each, zeros(len(each), *room, inputs), zeros(sum(each), *room), self._ids)
            for each, inputs in sites
        ]

    def site(self, index: int) -> StackedSite:
        return self._sites[index]

    def fill(self, slot: int, adapter_id: int, adapter: PackedAdapter) -> None:
        """It queues behind the steps that still use the slot."""
        with self._device.current():
            data = self._device.upload(adapter.data).view(self._dtype)
            for site in self._sites:
                site.down[:, slot].zero_()
                site.up[:, slot].zero_()
            for index, section, rank in adapter.table.reshape(-1, 3).tolist():
                site = self._sites[index]
                up = site.up.split(list(site.sections))[section][:, slot, :rank]
                for target in (site.down[section, slot, :rank], up):
                    target.copy_(data[: target.numel()].view(target.shape))
                    data = data[target.numel() :]
            # A slot whose next adapter could not be read may still have this one.
            self._ids.masked_fill_(self._ids == adapter_id, -1)
            self._ids[slot].fill_(adapter_id)


def packed(updates: Sequence[Update], dtype: torch.dtype) -> PackedAdapter:
    arrays = (array.ravel() for each in updates for array in (each.down, each.up * each.scale))
    weights = torch.cat([torch.from_numpy(array).to(dtype) for array in arrays])
    data = functional.pad(weights, (0, -len(weights) % 4)).view(torch.uint8).numpy()
    return PackedAdapter(np.array([(u.site, u.section, len(u.down)) for u in updates]), data)
