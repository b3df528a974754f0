"""What each `dtype` computes on each instruction set.

It is a fixed table, never a matter of timing, so that a restart changes no bit.
"""

from typing import Literal, NamedTuple

import torch

Weights = Literal["float32", "int12", "bfloat16"]
# For a 16-bit checkpoint. Portable vectors have no product that is cheaper than float32's.
_AUTO: dict[str, Weights] = {
    "avx512_vnni": "int12",
    "avx512": "int12",
    "avx_vnni": "int12",
    "avx2": "int12",
    "portable": "float32",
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

    @classmethod
    def chosen(cls, isa: str, dtype: str, kv_cache_dtype: str, has_bfloat16: bool) -> "Arithmetic":
        asked: dict[str, Weights] = {
            "auto": _AUTO[isa],
            "float32": "float32",
            "float16": "int12",
            "bfloat16": "bfloat16" if has_bfloat16 else "int12",
        }
        weights = asked[dtype]
        if kv_cache_dtype == "auto":
            kv_cache_dtype = "float32" if weights == "float32" else "int16"
        return cls(weights, kv_cache_dtype, rounds_float32=dtype != "auto")

    def format_of(self, stored: torch.dtype) -> str:
        """The native format that multiplies weights of this type."""
        name = str(stored).removeprefix("torch.")
        if self.weights == "float32" or (stored == torch.float32 and not self.rounds_float32):
            return name
        return "bfloat16_pairs" if self.weights == name else f"{name}_as_int12"

    def __str__(self) -> str:
        return (
            f"unquantized weights multiplied {_DESCRIPTIONS[self.weights]}, {self.cache} KV cache"
        )
