"""Frequencies of rotary position embeddings, for each `rope_type`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.errors import ModelError, brief

Frequencies = npt.NDArray[np.float64]


def _llama3(plain: Frequencies, rope: dict[str, Any]) -> Frequencies:
    """Slows the low frequencies by `factor`, keeps the high ones, and blends those between."""
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.asarray(plain * (kept + (1 - kept) / rope["factor"]))


_SCALINGS: dict[str, Callable[[Frequencies, dict[str, Any]], Frequencies]] = {
    "default": lambda plain, rope: plain,
    "linear": lambda plain, rope: plain / rope["factor"],
    "llama3": _llama3,
}


def rope_frequencies(rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    """Takes transformers' `rope_parameters`; gives radians a position for each rotated pair."""
    kind = rope["rope_type"]
    if kind not in _SCALINGS:
        raise ModelError(
            f"the model's rope_type is {brief(kind)}; Headrace runs {', '.join(_SCALINGS)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ModelError("the model has a partial_rotary_factor; Headrace rotates whole heads")
    plain = float(rope["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    return tuple(_SCALINGS[kind](plain, rope).tolist())
