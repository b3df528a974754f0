"""FP8, with scales by tensor, by channel or by block."""

from typing import Any

from headrace.ops.grouped import Grouped
from headrace.weights.formats.method import BY_CHANNEL, BY_TENSOR, FLOATS, Method, Module


class Fp8(Method):
    def __init__(self, settings: dict[str, Any]) -> None:
        rows, columns = map(int, settings.get("weight_block_size") or BY_TENSOR)
        self._tiles = [(max(rows, 0), max(columns, 0)), BY_TENSOR, BY_CHANNEL]

    def kinds(self, module: Module) -> list[str]:
        if not module.has("weight") or module.type_of("weight") in FLOATS:
            return []
        # Despite its name, that one multiplies too.
        return ["weight", "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"]

    def read(self, module: Module) -> Grouped:
        return module.in_bytes(self.kinds(module)[1], self._tiles)
