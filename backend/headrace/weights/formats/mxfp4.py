"""MXFP4, as gpt-oss has its experts: floats of four bits, with a power of two for each 32."""

from typing import Any

import numpy as np

from headrace.ops.grouped import FLOAT4, Array, Grouped, GroupedRows, Scheme
from headrace.weights.formats.method import Method, Module, unpacked


class Mxfp4(Method):
    def __init__(self, settings: dict[str, Any]) -> None:
        pass

    def kinds(self, module: Module) -> list[str]:
        return []

    def read(self, module: Module) -> Grouped:
        raise AssertionError("only stacked experts are in MXFP4")

    def stacked_names(self, stack: Module) -> list[str]:
        is_plain = stack.name in stack.tensors
        return [] if is_plain else [f"{stack.name}_blocks", f"{stack.name}_scales"]

    def read_expert(self, stack: Module, count: int, number: int) -> Grouped:
        tensors, _, outputs, inputs = stack
        (codes_name, scales_name), group = self.stacked_names(stack), FLOAT4.group
        shape = (count, outputs, -(-inputs // group))

        def read(rows: Array) -> GroupedRows:
            codes = tensors.array(codes_name, ["uint8"], [(*shape, group // 2)])[number, rows]
            exponents = tensors.array(scales_name, ["uint8"], [shape])[number, rows]
            if exponents.max() == 255:
                tensors.refuse(scales_name, "has a scale that is not finite")
            # Our levels are doubled, so that they are whole.
            halved = np.maximum(exponents, 1) - 1
            return GroupedRows(unpacked(codes.reshape(len(rows), -1), 4), halved)

        blocks = np.arange(shape[2] * group) // group
        return Grouped(Scheme(FLOAT4, "exponent"), outputs, blocks, read, range(inputs))
