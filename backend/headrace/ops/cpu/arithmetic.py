"""What each `dtype` computes on each instruction set.

It is a fixed table, never a matter of timing, so that a restart changes no bit.
"""

from typing import Literal, NamedTuple

import torch

from headrace.cache_spec import CacheSpec
from headrace.ops.grouped import FLOAT8, Codes

Weights = Literal["float32", "int12", "bfloat16"]


class _Set(NamedTuple):
    # What a 16-bit checkpoint gets under auto.
    weights: Weights = "int12"
    cache: str = "int16"
    # Whether int8 weights meet inputs of one byte, rather than two.
    multiplies_bytes: bool = True


# Portable vectors and ARM's have no product of 16-bit integers that is cheaper than float32's.
INSTRUCTION_SETS = {
    "amx": _Set(),
    "avx512_winograd": _Set(),
    "avx512_vnni": _Set(),
    "avx512": _Set(multiplies_bytes=False),
    "avx_vnni": _Set(),
    "avx2": _Set(multiplies_bytes=False),
    "neon_dot": _Set("float32"),
    "portable": _Set("float32", "float32", multiplies_bytes=False),
}
_DESCRIPTIONS = {
    "float32": "in float32",
    "int12": "as 12-bit integers",
    "bfloat16": "in bfloat16",
}


class Arithmetic(NamedTuple):
    # How float weights are multiplied. Quantized ones have a way of their own.
    weights: Weights
    cache: str
    rounds_float32: bool
    # Whether nothing is rounded, not even the inputs of published quantized weights.
    is_exact: bool

    @classmethod
    def chosen(cls, isa: str, dtype: str, kv_cache_dtype: str, has_bfloat16: bool) -> "Arithmetic":
        asked: dict[str, Weights] = {
            "auto": INSTRUCTION_SETS[isa].weights,
            "float32": "float32",
            "float16": "int12",
            "bfloat16": "bfloat16" if has_bfloat16 else "int12",
        }
        weights = asked[dtype]
        if kv_cache_dtype == "auto":
            caches = {"auto": INSTRUCTION_SETS[isa].cache, "float32": "float32"}
            kv_cache_dtype = caches.get(dtype, "int16")
        return cls(
            weights, kv_cache_dtype, rounds_float32=dtype != "auto", is_exact=dtype == "float32"
        )

    def format_of(self, stored: torch.dtype) -> str:
        """The native format that multiplies weights of this type."""
        name = str(stored).removeprefix("torch.")
        if self.weights == "float32" or (stored == torch.float32 and not self.rounds_float32):
            return name
        return "bfloat16_pairs" if self.weights == name else f"{name}_as_int12"

    def format_of_codes(self, codes: Codes) -> str:
        """FP8's levels span too much for 16-bit integers."""
        return codes.name + "_in_floats" * (self.is_exact or codes is FLOAT8)

    def format_of_cache(self, spec: CacheSpec) -> str:
        """A latent's rotated part may be far larger than its rest, so the two share no scale."""
        if spec.kind == "paged":
            return self.cache
        return "latent_float32" if self.cache == "float32" else "latent_float16"

    def __str__(self) -> str:
        return (
            f"unquantized weights multiplied {_DESCRIPTIONS[self.weights]}, {self.cache} KV cache"
        )
