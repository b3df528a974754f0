"""A `Routing` in torch. csrc/routing.h is the same in C++."""

import torch
from torch import Tensor

from headrace.ops.interface import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's weights, and the experts that they are for."""
    merits = scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    if routing.biases is not None:
        merits = scores + routing.biases
    if routing.top_groups < routing.groups:
        grouped = merits.view(len(merits), routing.groups, merits.shape[1] // routing.groups)
        sums = grouped.topk(min(2, grouped.shape[2])).values.sum(-1)
        best = sums.topk(routing.top_groups).indices
        barred = torch.full_like(sums, -torch.inf).scatter_(1, best, 0)
        merits = (grouped + barred[:, :, None]).flatten(1)
    weights, chosen = merits.topk(routing.top_k)
    if merits is not scores:
        weights = scores.gather(1, chosen)
    if routing.renormalizes:
        total = weights.sum(-1, keepdim=True)
        weights /= total + 1e-20 if routing.sigmoid else total
    if routing.scales is not None:
        weights *= routing.scales[chosen]
    return weights if routing.scale == 1 else weights * routing.scale, chosen
