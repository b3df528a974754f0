"""Each sequence's sampling settings and random numbers, worked out for a whole batch at once."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from headrace.ops.sampling import Draw
from headrace.step import SamplingSpec

# SplitMix64, which can jump to any place in its stream.
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


class Draws:
    """A number depends on the seed, the sequence's index and the position, and on nothing else."""

    def __init__(self, rows: int) -> None:
        self._settings = np.zeros((rows, len(Draw._fields)))
        self._keys = np.zeros(rows, np.uint64)

    def admit(self, row: int, spec: SamplingSpec) -> None:
        self._settings[row] = Draw(spec.temperature, spec.top_k, spec.top_p, spec.min_p)
        key = hashlib.blake2b(struct.pack("<2Q", spec.seed % 2**64, spec.index), digest_size=8)
        self._keys[row] = int.from_bytes(key.digest(), "little")

    def at(self, rows: Sequence[int], positions: Sequence[int]) -> npt.NDArray[np.float64]:
        """The fields of a `Draw` for each row."""
        chosen = np.array(rows, np.intp)
        draws = self._settings.take(chosen, axis=0)
        if np.count_nonzero(draws[:, 0]):
            bits = self._keys[chosen] + np.array(positions, np.uint64) * _STRIDE
            for shift, factor in _ROUNDS:
                bits = (bits ^ bits >> shift) * factor
            draws[:, -1] = ((bits ^ bits >> 31) >> 11) * 2.0**-53
        return draws
