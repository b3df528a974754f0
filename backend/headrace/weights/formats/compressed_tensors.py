"""compressed-tensors, as llmcompressor writes it. Each layer's shapes tell which scheme it has."""

from typing import Any

import numpy as np

from headrace.ops.grouped import INTEGERS, Array, Grouped
from headrace.weights.formats.method import (
    BY_CHANNEL,
    BY_TENSOR,
    FLOATS,
    Method,
    Module,
    Tile,
    check_setting,
    group_tile,
    unpacked,
)

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class CompressedTensors(Method):
    def __init__(self, settings: dict[str, Any]) -> None:
        sparsity = settings.get("sparsity_config") or {}
        check_setting({"sparsity": sparsity.get("format")}, "sparsity", ["dense"])
        # Transforms of the weights are in them already. Others would have to run.
        transforms = (settings.get("transform_config") or {}).get("config_groups") or {}
        for place in (each for group in transforms.values() for each in group["apply"]):
            name = "transforms at"
            check_setting({name: place["location"]}, name, ["weight_input", "weight_output"])
        self._bits: list[int] = []
        self._tiles: list[Tile] = []
        # Those that every scheme calls for.
        self._needed = {"weight_zero_point", "weight_g_idx"}
        for group in (settings.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                check_setting(group if group.get("format") else settings, "format", _FORMATS)
                allowed = [8] if weights.get("type") == "float" else [8, 4]
                self._bits.append(check_setting(weights, "num_bits", allowed))
                self._tiles.append(_tile(weights))
                if weights.get("symmetric") is not False:
                    self._needed.discard("weight_zero_point")
                if weights.get("actorder") not in ("group", "dynamic", True):
                    self._needed.discard("weight_g_idx")

    def kinds(self, module: Module) -> list[str]:
        if module.has("weight_packed"):
            codes = "weight_packed"
        elif module.has("weight") and module.type_of("weight") not in FLOATS:
            codes = "weight"
        else:
            return []
        others = filter(module.has, ("weight_zero_point", "weight_g_idx", "weight_shape"))
        return [codes, "weight_scale", *sorted({*self._needed, *others})]

    def read(self, module: Module) -> Grouped:
        _, _, outputs, inputs = module
        if not module.has("weight_packed"):
            return module.in_bytes("weight_scale", self._tiles)
        shapes = {(outputs, -(-inputs * bits // 32)): bits for bits in self._bits}
        bits = shapes[module.array("weight_packed", ["int32"], *shapes).shape]  # type: ignore[index]
        tile = module.tile_of("weight_scale", self._tiles)
        rows, blocks = -(-outputs // tile[0]), -(-inputs // tile[1])

        def read_codes(rows: Array) -> Array:
            return unpacked(module.array("weight_packed", ["int32"])[rows], bits)[:, :inputs]

        def read_zeros() -> Array:
            kind = "weight_zero_point"
            if module.type_of(kind) == "int8":  # as it is by tensor, and in early versions
                zeros = module.array(kind, ["int8"], module.array("weight_scale", FLOATS).shape)
                return zeros.reshape(rows, blocks).astype(np.int16) + (1 << bits - 1)
            words = module.array(kind, ["int32"], (-(-rows * bits // 32), blocks))
            return unpacked(words.T, bits)[:, :rows].T

        return module.grouped(
            INTEGERS[bits],
            read_codes,
            "weight_scale",
            tile,
            module.blocks("weight_g_idx", tile[1]),
            read_zeros if module.has("weight_zero_point") else None,
        )


def _tile(weights: dict[str, Any]) -> Tile:
    strategy = check_setting(weights, "strategy", ["group", "channel", "tensor", "block"])
    if strategy == "block":
        sizes = weights["block_structure"]
        rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
        return max(rows, 0), max(columns, 0)
    usual = {"channel": BY_CHANNEL, "tensor": BY_TENSOR}
    return usual.get(strategy) or group_tile(weights.get("group_size"))
