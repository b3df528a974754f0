"""What a rank other than 0 does once it has its weights: whatever it is told."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from headrace.models.shape import Pool
from headrace.ops.interface import Backend, Batch
from headrace.parallel.group import Group
from headrace.parallel.orders import Order, StepReader, least_room
from headrace.parallel.sharded import ShardedDecoder


def follow(group: Group, model: ShardedDecoder, backend: Backend, ranks_a_host: int) -> object:
    """Returns only at the end of a rehearsal, with what that has built."""
    forward: Callable[[Batch], Tensor] | None = None
    while True:
        arrays = group.receive()
        order, *numbers = arrays[0].tolist()
        if order == Order.COMPILE:
            pools = [Pool(*each) for each in arrays[1].reshape(-1, 2).tolist()]
            forward = model.compile(group, backend, pools, *numbers)
            reader = StepReader(group, backend.device)
        elif order == Order.STEP and forward:
            forward(reader.batch(arrays))
        elif order == Order.MEASURE:
            rehearse = partial(follow, group, model, backend, ranks_a_host)
            own = backend.cache_room(rehearse if numbers[0] else None)
            least_room(group, backend, own, ranks_a_host)
        else:
            return forward
