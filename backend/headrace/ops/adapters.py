"""LoRA adapters, as every back end takes them. A row has the one whose id is in its columns."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.ops.interface import Packed


class Site(NamedTuple):
    """A matrix that adapters may change."""

    # The outputs of each of its modules.
    sections: tuple[int, ...]
    inputs: int


class Update(NamedTuple):
    """It adds `scale * up @ down @ x` to one section of a site's outputs."""

    site: int
    section: int
    # [rank, inputs] and [outputs, rank]
    down: npt.NDArray[np.float32]
    up: npt.NDArray[np.float32]
    scale: float


class PackedAdapter(NamedTuple):
    """In a back end's own layout, but in plain arrays, so that it can be sent to another rank."""

    table: npt.NDArray[np.int64]
    # Bytes, in whole words of eight.
    data: npt.NDArray[Any]


class Capacity(NamedTuple):
    slots: int
    # A back end that sets memory aside needs it.
    rank: int


class Adapted(NamedTuple):
    """`linear` takes this in the place of a packed matrix."""

    weight: Packed
    site: Packed


class AdapterSlots(ABC):
    """Room for the adapters that a step may use."""

    @abstractmethod
    def site(self, index: int) -> Packed: ...

    @abstractmethod
    def fill(self, slot: int, adapter_id: int, adapter: PackedAdapter) -> None:
        """Between steps. It is quick, since the adapter is packed already."""
