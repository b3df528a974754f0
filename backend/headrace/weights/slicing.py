"""Takes a rank's slice out of a matrix's tensors."""

from itertools import accumulate

import torch
from torch import Tensor

from headrace.weights.sharding import Slice
from headrace.weights.spec import Matrix


def inputs_of(wanted: Slice, weight: Tensor) -> Tensor:
    return weight[:, wanted.inputs.start : wanted.inputs.stop]


def outputs_of(matrix: Matrix, wanted: Slice, tensors: list[Tensor]) -> Tensor:
    """The wanted outputs among those of the tensors, with nothing else copied."""
    if groups := matrix.interleaved:
        sizes = [cut.size // groups for cut in matrix.output_cuts]
        sections = torch.arange(matrix.outputs).view(groups, -1).split(sizes, 1)
        order = torch.cat([section.flatten() for section in sections])
        return tensors[0][torch.cat([order[each.start : each.stop] for each in wanted.outputs])]
    starts = list(accumulate(map(len, tensors), initial=0))
    pieces = [
        tensor[max(outputs.start - start, 0) : outputs.stop - start]
        for outputs in wanted.outputs
        for tensor, start in zip(tensors, starts, strict=False)
        if start < outputs.stop and outputs.start < start + len(tensor)
    ]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def rows_by_module(matrix: Matrix, wanted: Slice) -> list[Tensor]:
    """The wanted outputs of each module, in the order that the matrix has them."""
    rows = outputs_of(matrix, wanted, [torch.arange(matrix.outputs)])
    places = zip(accumulate(matrix.modules.values()), matrix.modules.values(), strict=True)
    return [rows[(rows >= end - size) & (rows < end)] - (end - size) for end, size in places]
