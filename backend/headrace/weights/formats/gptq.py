"""GPTQ. Its codes are packed along the inputs, and its zeros along the outputs."""

from typing import Any

import numpy as np

from headrace.ops.grouped import INTEGERS, Array, Grouped
from headrace.weights.formats.method import Method, Module, check_setting, group_tile, unpacked

_BITS = (4, 8)


class Gptq(Method):
    def __init__(self, settings: dict[str, Any]) -> None:
        for name in ("is_marlin_format", "rotation", "adapter"):
            check_setting(settings, name, [False])
        name = "checkpoint_format" if "checkpoint_format" in settings else "format"
        # The first format stores each zero less one.
        self._is_first = check_setting(settings, name, ["gptq", "gptq_v2"]).lower() == "gptq"
        # Some layers may have settings of their own. Their shapes tell which.
        others = (settings.get("dynamic") or {}).values()
        every = [settings, *(settings | each for each in others if isinstance(each, dict))]
        self._bits = [check_setting(each, "bits", _BITS) for each in every]
        self._tiles = [group_tile(each.get("group_size")) for each in every]
        moves_groups = settings.get("desc_act") and not settings.get("static_groups")
        self._is_reordered = bool(moves_groups and self._tiles[0][1])

    def kinds(self, module: Module) -> list[str]:
        if not module.has("qweight"):
            return []
        has_order = self._is_reordered or module.has("g_idx")
        return ["qweight", "qzeros", "scales", *["g_idx"] * has_order]

    def read(self, module: Module) -> Grouped:
        _, _, outputs, inputs = module
        shapes = {(-(-inputs * bits // 32), outputs): bits for bits in self._bits}
        bits = shapes[module.array("qweight", ["int32"], *shapes).shape]  # type: ignore[index]
        tile = module.tile_of("scales", self._tiles, transposed=True)

        def read_codes(rows: Array) -> Array:
            return unpacked(module.array("qweight", ["int32"]).take(rows, 1).T, bits)[:, :inputs]

        def read_zeros() -> Array:
            shape = -(-inputs // tile[1]), -(-outputs * bits // 32)
            words = module.array("qzeros", ["int32"], shape).view(np.uint32)
            # To whole words, since the writers let a zero of 0 borrow from its neighbour.
            ones = np.uint32(self._is_first * (2**32 - 1) // (2**bits - 1))
            return unpacked(words + ones, bits)[:, :outputs].T

        blocks = module.blocks("g_idx", tile[1])
        return module.grouped(INTEGERS[bits], read_codes, "scales", tile, blocks, read_zeros, True)
