"""Rank 0's model. To the runner it is any model; it has the other ranks do as it does."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from headrace.errors import EngineError, InvalidOptionError, ModelError, first_line
from headrace.models.shape import Pool
from headrace.models.sharding import Shard
from headrace.ops.interface import Backend, Batch, CacheRoom
from headrace.options import EngineOptions
from headrace.parallel.crew import Crew, listen
from headrace.parallel.group import CONNECT, Group, c10d
from headrace.parallel.orders import Order, least_room, send_step
from headrace.parallel.sharded import ShardedDecoder
from headrace.source import Source

_log = logging.getLogger(__name__)
# The other ranks take these from rank 0. No code comes with a model that they run.
_SHARED = ("revision", "quantization", "gpu_memory_utilization", "enforce_eager", "num_threads")
# A collective may fail a moment before the lifeline says whose fault that is.
_BLAME_SECONDS = 0.5
# Ranks do equal work, so one waits for another far less than this.
_STUCK_SECONDS = 120


class Leader:
    def __init__(
        self, shard: Shard, source: Source, options: EngineOptions, backend: Backend
    ) -> None:
        self._backend, self._ranks_a_host = backend, options.ranks_a_host
        _check_gpus(backend.device, options.ranks_a_host)
        files = source.weights(verify=True)
        self._crew = crew = Crew(options)
        weakref.finalize(self, crew.end)
        try:
            # torch's store would listen on every interface, unless it is handed a socket.
            door = listen(crew.ip, 0)
            port = door.getsockname()[1]
            store = c10d.TCPStore(
                crew.ip, port, None, True, CONNECT, False, master_listen_fd=door.detach()
            )
            shared = {name: getattr(options, name) for name in _SHARED} | {
                "model": str(source.folder.absolute()),
                "device": "cuda" if backend.queues_work else "cpu",
                "dtype": str(backend.dtype).removeprefix("torch."),
                "cpu_isa": options.cpu_isa,
            }
            invitation = {"size": shard.size, "store_port": port, "options": shared}
            crew.gather(invitation, first_gpu=backend.device.index or 0)
            self._shard = ShardedDecoder.load(shard, options.quantization, files, backend)
            for rank, report in enumerate(crew.reports(), 1):
                if report["fingerprint"] != self._shard.fingerprint:
                    raise ModelError(f"{crew.name_of(rank)} has another model; give it rank 0's")
            crew.start_watch()
            self._group = Group(
                store, 0, shard.size, crew.ip, backend.device, partial(_check, crew)
            )
            crew.on_failure = self._group.abort
        except BaseException:
            crew.end()
            raise

    def failure(self) -> str | None:
        return self._crew.failure

    def compile(
        self, backend: Backend, pools: Sequence[Pool], max_tokens: int, max_outputs: int
    ) -> Callable[[Batch], Tensor]:
        with self._together():
            self._group.send([[Order.COMPILE, max_tokens, max_outputs], pools])
            forward = self._shard.compile(self._group, backend, pools, max_tokens, max_outputs)

        def logits(batch: Batch) -> Tensor:
            with self._together():
                send_step(self._group, batch)
                return forward(batch)

        return logits

    def cache_room(self, rehearse: Callable[[], object] | None = None) -> CacheRoom:
        def rehearse_together() -> object:
            built = rehearse and rehearse()
            self._group.send([[Order.END_REHEARSAL]])
            return built

        with self._together():
            self._group.send([[Order.MEASURE, rehearse is not None]])
            own = self._backend.cache_room(rehearse and rehearse_together)
            return least_room(self._group, self._backend, own, self._ranks_a_host)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Ranks that have fallen out of step cannot be brought back, so any error ends them all."""
        _check(self._crew)
        try:
            yield
        except BaseException as error:
            self._crew.ended.wait(_BLAME_SECONDS)
            self._crew.end(f"rank 0 failed: {first_line(error)}")
            if isinstance(error, Exception):
                _check(self._crew)
            raise


def _check(crew: Crew, waited: float = 0) -> None:
    if waited > _STUCK_SECONDS:
        crew.end(f"a rank is alive, but has been stuck in a step for {_STUCK_SECONDS} s")
    if crew.failure:
        raise EngineError(crew.failure)


def _check_gpus(device: torch.device, ranks: int) -> None:
    if device.type == "cuda" and device.index + ranks > (count := torch.cuda.device_count()):
        raise InvalidOptionError(
            f"tensor_parallel_size needs {ranks} GPUs on this host, from number {device.index} on,"
            f" but torch sees {count}; lower it, or raise nnodes"
        )
