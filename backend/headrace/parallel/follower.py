"""What a rank other than 0 does once it has its weights: whatever it is told."""

from functools import partial

import numpy as np

from headrace.cache_spec import Pool
from headrace.ops.adapters import Capacity, PackedAdapter
from headrace.ops.backend import Backend, Forward
from headrace.parallel.commands import Command, StepReader, least_room, share_failures
from headrace.parallel.group import Group
from headrace.parallel.sharded import ShardedModel


def follow(group: Group, model: ShardedModel, backend: Backend, ranks_a_host: int) -> object:
    """Returns only at the end of a warm-up, with what that has built."""
    forward: Forward | None = None
    while True:
        arrays = group.receive()
        command, *numbers = arrays[0].tolist()
        if command == Command.COMPILE:
            pools = [Pool(*each) for each in arrays[1].reshape(-1, 2).tolist()]
            forward = model.compile(group, backend, pools, *numbers)
            reader = StepReader(group, backend.device.torch_device)
        elif command == Command.STEP and forward:
            forward(reader.batch(arrays))
        elif command == Command.SLOTS:
            adapters = model.model.take_adapters(backend, Capacity(*numbers))
        elif command == Command.ADAPTER:
            rank, slot, adapter_id = numbers
            if rank == group.rank:
                adapters.fill(slot, adapter_id, PackedAdapter(arrays[1], arrays[2].view(np.uint8)))
        elif command == Command.MEASURE:
            warm_up = partial(follow, group, model, backend, ranks_a_host)
            own = backend.device.cache_room(warm_up if numbers[0] else None)
            least_room(group, backend, own, ranks_a_host)
        elif command == Command.FAILURES:
            share_failures(group, backend)
        else:
            return forward
