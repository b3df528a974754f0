"""Rotary position embeddings, for each `rope_type`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.errors import NotTunedError, brief
from headrace.models.shape import DynamicNtk, Lengths

Frequencies = npt.NDArray[np.float64]
Parameters = dict[str, Any]
_ANY_LENGTH = 2**30 - 1


class Rope(NamedTuple):
    # Radians a position, for each rotated pair.
    frequencies: tuple[float, ...]
    lengths: Lengths
    # Multiplies the attention scores.
    score_scale: float = 1.0
    ntk: DynamicNtk | None = None


def _default(plain: Frequencies, rope: Parameters, trained: int) -> Rope:
    return Rope(tuple(plain.tolist()), Lengths(trained, trained))


def _linear(plain: Frequencies, rope: Parameters, trained: int) -> Rope:
    # Some configurations give the length before scaling, and some after.
    most = max(trained, int(trained * rope["factor"]))
    return Rope(tuple((plain / rope["factor"]).tolist()), Lengths(trained, most))


def _llama3(plain: Frequencies, rope: Parameters, trained: int) -> Rope:
    """Slows the low frequencies by `factor`, keeps the high ones, and blends those between."""
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return _default(plain * (kept + (1 - kept) / rope["factor"]), rope, trained)


def _yarn(plain: Frequencies, rope: Parameters, trained: int) -> Rope:
    """Like llama3, but it blends by a pair's index, and it sharpens attention."""
    original, pairs = rope["original_max_position_embeddings"], len(plain)
    factor = rope.get("factor") or trained / original

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    amplitude = rope.get("attention_factor")
    if amplitude is None:
        split = rope.get("mscale") and rope.get("mscale_all_dim")
        amplitude = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if split else gain(1)
    blended = plain * (1 - slowed + slowed / factor)
    length = max(trained, int(original * factor))
    return _default(blended, rope, length)._replace(score_scale=amplitude**2)


def _dynamic(plain: Frequencies, rope: Parameters, trained: int) -> Rope:
    lengths = Lengths(max(trained, int(trained * rope["factor"])), _ANY_LENGTH)
    return Rope(tuple(plain.tolist()), lengths, ntk=DynamicNtk(rope["factor"], trained))


_TYPES: dict[str, Callable[[Frequencies, Parameters, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": _dynamic,
}


def read_rope(rope: Parameters, head_dim: int, trained_length: int) -> Rope:
    """Takes transformers' `rope_parameters`."""
    kind = rope["rope_type"]
    if kind not in _TYPES:
        raise NotTunedError(f"its rope_type is {brief(kind)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise NotTunedError("it has a partial_rotary_factor")
    plain = float(rope["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    return _TYPES[kind](plain, rope, trained_length)
