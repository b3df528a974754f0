"""AWQ. Its codes and zeros are packed along the outputs, the even ones of each eight first."""

from typing import Any

import numpy as np

from headrace.ops.grouped import INTEGERS, Array, Grouped
from headrace.weights.formats.method import Method, Module, check_setting, group_tile


class Awq(Method):
    def __init__(self, settings: dict[str, Any]) -> None:
        check_setting(settings, "bits", [4])
        check_setting(settings, "version" if settings.get("version") else "format", ["gemm"])
        self._tile = group_tile(settings.get("group_size"))

    def kinds(self, module: Module) -> list[str]:
        return ["qweight", "qzeros", "scales"] if module.has("qweight") else []

    def read(self, module: Module) -> Grouped:
        _, _, outputs, inputs = module
        tile = module.tile_of("scales", [self._tile], transposed=True)

        def rows_of(kind: str, length: int, rows: Array) -> Array:
            packed = module.array(kind, ["int32"], (length, -(-outputs // 8))).view(np.uint8)
            halves = rows // 8 * 8 + rows % 2 * 4 + rows % 8 // 2
            codes: Array = packed.take(halves // 2, 1) >> (halves % 2 * 4).astype(np.uint8) & 15
            return codes.T

        return module.grouped(
            INTEGERS[4],
            lambda rows: rows_of("qweight", inputs, rows),
            "scales",
            tile,
            np.arange(inputs) // tile[1],
            lambda: rows_of("qzeros", -(-inputs // tile[1]), np.arange(outputs)),
            transposed=True,
        )
