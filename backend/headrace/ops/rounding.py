"""Rounds weights in torch, on any device. A CPU has the same for integers in `isa/quantize.h`."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.quantized import FP8, INT4, INT8, INT8_ROTATED, Format, Quantized

_WEIGHTS_AT_ONCE = 2**24
# Where the extreme weight of a group of int4 may be put.
_ENDS = (-8, -8.2, -7.8, -7.6, -7.4, -7.2, -7, 7, 7.3)


def hadamard(x: Tensor, size: int) -> Tensor:
    """Of each `size` numbers of a row. It spreads outliers, keeps products and undoes itself."""
    return (x.reshape(-1, size) @ _hadamard_matrix(size, x.dtype, x.device)).view(x.shape)


@cache  # for good, since graphs hold its address
def _hadamard_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), signs)
    return signs.div(size**0.5).to(device, dtype)


def quantized(weight: Tensor, to: Format, device: torch.device) -> Quantized:
    inputs = weight.shape[1]
    pieces = [_rounded(rows.to(device), to) for rows in weight.split(_WEIGHTS_AT_ONCE // inputs)]
    codes, scales = (torch.cat([each.cpu() for each in part]) for part in zip(*pieces, strict=True))
    return Quantized(to, codes, scales, inputs)


def _rounded(rows: Tensor, to: Format) -> tuple[Tensor, Tensor]:
    groups = functional.pad(rows.float(), (0, -rows.shape[1] % to.group)).reshape(
        len(rows), -1, to.group
    )
    groups = hadamard(groups, to.group) if to is INT8_ROTATED else groups
    scales = _int4_scales(groups) if to is INT4 else _covering(groups, 448 if to is FP8 else 127)
    levels = (groups * torch.where(scales.abs() < torch.finfo().tiny, 0, 1 / scales)).flatten(1)
    if to is INT4:
        codes = levels.round().clamp(-8, 7) + 8
        levels = codes[:, 0::2] + 16 * codes[:, 1::2]
    elif to is not FP8:
        levels = levels.round() + 128 * (to is not INT8)
    return levels.to(to.dtype), scales[..., 0].bfloat16()


def _covering(groups: Tensor, highest: int) -> Tensor:
    """Rounded up to a bfloat16, so that nothing is clipped."""
    bits = (groups.abs().amax(-1, keepdim=True) / highest).view(torch.int32)
    return (bits + 0xFFFF & -0x10000).view(torch.float32)


def _int4_scales(groups: Tensor) -> Tensor:
    """The one with the least error, where each counts by its weight's square."""
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    importance, best, best_gain = (
        (groups / extreme).square(),
        extreme / -8,
        torch.zeros_like(extreme),
    )
    for end in _ENDS:
        codes = (groups * (end / extreme)).round().clamp(-8, 7)
        along, squares = ((importance * codes * each).sum(-1, True) for each in (groups, codes))
        is_better = (gain := along * along / squares) > best_gain
        best, best_gain = (along / squares).where(is_better, best), gain.where(is_better, best_gain)
    return best.bfloat16().float()
