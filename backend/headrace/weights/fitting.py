"""Rounds a matrix to int4 so that its outputs change least on given inputs.

The method is GPTQ's (Frantar and others, 2022): the largest inputs go first, and the weights that
are not yet rounded make up for the error of those that are.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.ops.quantized import INT4, Format, Quantized

# Of the inputs' mean energy. It keeps errors out of directions that the sample happens to lack.
_DAMPING = 0.1
# Inputs that take the errors of all earlier ones in one matrix product.
_RUN = 32


def fitted(
    weight: Tensor, inputs: Tensor, quantize: Callable[[Tensor, Format], Quantized]
) -> Quantized:
    """`inputs` has a row for each token. `quantize` rounds plainly, and here chooses the scales."""
    plain = quantize(weight, INT4)
    if not inputs.any():
        return plain
    order = inputs.norm(dim=0).argsort(descending=True, stable=True)
    feedback, steps = _feedback(inputs[:, order]), plain.scales.float().T.contiguous()
    inverses = torch.where(steps == 0, 0, 1 / steps)
    # A row for each input. Once it is rounded, the row holds its error.
    rows = weight.T.contiguous()[order].float()
    codes = torch.full((len(steps) * INT4.group, len(weight)), 8, dtype=torch.uint8)
    for at, source in enumerate(order.tolist()):
        first, group = at - at % _RUN, source // INT4.group
        if at == first:
            rows[at : at + _RUN].addmm_(feedback[:at, at : at + _RUN].T, rows[:at], alpha=-1)
        row = rows[at].addmv_(rows[first:at].T, feedback[first:at, at], alpha=-1)
        code = (row * inverses[group]).round_().clamp_(-8, 7)
        row.addcmul_(code, steps[group], value=-1)
        codes[source] = code + 8
    return plain._replace(codes=(codes[0::2] | codes[1::2] << 4).T.contiguous())


def _feedback(inputs: Tensor) -> Tensor:
    """Row i says how much of input i's error each later weight gives up."""
    tokens, width = inputs.shape
    inputs /= inputs.abs().max()
    hessian = inputs.T @ inputs
    # A rare expert has fewer tokens than inputs, and so they are trusted less.
    hessian.diagonal().add_(_DAMPING * max(1, width / tokens) * hessian.diagonal().mean())
    hessian = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    factor: Tensor = torch.linalg.cholesky(hessian, upper=True)
    return factor.div_(factor.diagonal().clone()[:, None])
