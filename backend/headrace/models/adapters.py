"""Makes a loaded model take LoRA adapters. Like sharding, it wraps weights and changes no block."""

from typing import Any, Protocol

from headrace.ops.adapters import Adapted, Capacity, PackedAdapter
from headrace.ops.backend import Backend
from headrace.ops.interface import Packed
from headrace.weights.lora.reading import Lora, Sites, adaptable
from headrace.weights.sharding import Shard
from headrace.weights.spec import WeightMap


class AdapterHost(Protocol):
    def pack(self, lora: Lora) -> Any:
        """The slow part, for any thread."""

    def fill(self, slot: int, adapter_id: int, packed: Any) -> None:
        """Between steps."""


class RankAdapters:
    def __init__(
        self,
        declared: WeightMap,
        weights: list[dict[str, Packed]],
        backend: Backend,
        shard: Shard,
        capacity: Capacity,
    ) -> None:
        """It changes `weights`, so it comes before the model is compiled."""
        self._backend, self._sites = backend, Sites(declared, shard)
        self._slots = backend.adapter_slots(self._sites.shapes, capacity)
        for site, (number, name, _) in enumerate(adaptable(declared)):
            weights[number][name] = Adapted(weights[number][name], self._slots.site(site))

    def pack(self, lora: Lora, sites: Sites | None = None) -> PackedAdapter:
        """`sites` may be another rank's."""
        sites = sites or self._sites
        return self._backend.pack_adapter(sites.shapes, sites.updates(lora))

    def fill(self, slot: int, adapter_id: int, packed: PackedAdapter) -> None:
        self._slots.fill(slot, adapter_id, packed)
