"""Quantized weights as they lie on a GPU, in one form for ours and for published ones.

weight = scale * level, where the level is the code's own, or the code less a zero
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.grouped import FLOAT4, FLOAT8, INTEGERS, Array, Codes, Grouped, Scheme, as_float32
from headrace.ops.grouped_order import block_size, orders_of, sources_of
from headrace.ops.quantized import INT8, INT8_ROTATED, Quantized
from headrace.ops.rounding import hadamard

KINDS = (INTEGERS[4], INTEGERS[8], FLOAT4, FLOAT8)


class Form(NamedTuple):
    """What a kernel is compiled for."""

    codes: Codes
    # Codes in a row, and consecutive ones that share a scale.
    depth: int
    block: int
    scale_type: torch.dtype
    has_zeros: bool


class Coded(NamedTuple):
    """Each tensor has a row for each output. A mixture's have the experts before that."""

    form: Form
    # Of two in a byte, the first is in the low half.
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    inputs: int
    # The input that each code meets, or `inputs` for padding. None is as they are.
    order: Tensor | None = None
    is_rotated: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    def expert(self, number: int) -> "Coded":
        own: list[Any] = [each[number] if torch.is_tensor(each) else each for each in self]
        return Coded(*own)

    def prepared(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """The inputs as the codes meet them. In a mixture, `experts` has that of each row."""
        if self.order is not None:
            order = self.order.expand(len(x), -1) if experts is None else self.order[experts]
            return functional.pad(x, (0, 1)).gather(1, order)
        if self.is_rotated:
            padding = self.form.depth - self.inputs
            return hadamard(functional.pad(x, (0, padding)) if padding else x, self.form.block)
        return x.contiguous()

    def restored(self, rows: Tensor) -> Tensor:
        """Dequantized rows, back in the order and the basis of the inputs."""
        if self.order is not None:
            rows = rows.new_empty(len(rows), self.inputs + 1).index_copy_(1, self.order, rows)
        elif self.is_rotated:
            rows = hadamard(rows, self.form.block)
        return rows[:, : self.inputs].contiguous()


def holds(scheme: Scheme) -> bool:
    """Only GGUF files have the others."""
    return scheme.codes in KINDS and scheme.shift != "minimums" and not scheme.has_factors


def from_quantized(experts: Sequence[Quantized], device: torch.device) -> Coded:
    kind, _, _, inputs = experts[0]
    codes = torch.stack([each.codes.view(torch.uint8).to(device) for each in experts])
    scales = torch.stack([each.scales.to(device) for each in experts])
    if kind is INT8:
        codes ^= 128
    form = Form(kind.codes, scales.shape[-1] * kind.group, kind.group, scales.dtype, False)
    return Coded(form, codes, scales, None, inputs, is_rotated=kind is INT8_ROTATED)


def from_grouped(experts: Sequence[Grouped], device: torch.device) -> Coded:
    (scheme, outputs), inputs = (experts[0].scheme, experts[0].outputs), len(experts[0].inputs)
    orders = orders_of(experts)
    sources = list(map(sources_of, experts, orders))
    blocks = [weight.blocks[each] for weight, each in zip(experts, sources, strict=True)]
    block, depth = min(map(block_size, blocks)), len(sources[0])
    scale_type = getattr(torch, scheme.type.replace("exponent", "bfloat16"))
    form = Form(scheme.codes, depth, block, scale_type, scheme.shift == "zeros")

    def empty(dtype: torch.dtype, width: int) -> Tensor:
        return torch.empty(len(experts), outputs, width, dtype=dtype, device=device)

    def fill(target: Tensor, array: Array) -> None:
        target[number, rows[0] : rows[-1] + 1] = torch.from_numpy(array)

    codes = empty(torch.uint8, depth * scheme.codes.bits // 8)
    numbers = [empty(scale_type, -(-depth // block)) for _ in range(1 + form.has_zeros)]
    for number, weight in enumerate(experts):
        for rows in weight.pieces():
            stored: Any = weight.read(rows)
            own = stored.codes.take(sources[number], 1)
            fill(codes, own[:, 0::2] | own[:, 1::2] << 4 if scheme.codes.bits == 4 else own)
            for target, array in zip(numbers, stored[1:], strict=False):
                fill(target, as_float32(np.take(array, blocks[number][::block], 1), scheme.type))
    order = (
        None if orders[0] is None else torch.tensor(np.array(orders) % (inputs + 1), device=device)
    )
    return Coded(form, codes, numbers[0], numbers[1] if form.has_zeros else None, inputs, order)
