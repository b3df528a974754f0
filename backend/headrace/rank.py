"""A further rank of a tensor-parallel model. It does as rank 0 says, and ends when that ends."""

import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from typing import Annotated, Any, NoReturn

import typer

from headrace.errors import HeadraceError, first_line
from headrace.system.lifeline import BEAT_SECONDS, JOIN_SECONDS, Lifeline, greeting

_log = logging.getLogger("headrace")
# If another rank's death is what failed this one, rank 0 should hear of that first.
_BLAME_SECONDS = 1


def main(
    address: Annotated[str, typer.Argument(help="Rank 0's --master-addr and port, as HOST:PORT.")],
    model: Annotated[
        str | None, typer.Option(help="A hub id or a folder, if rank 0's folder is not here.")
    ] = None,
    local: Annotated[bool, typer.Option("--started-by-rank-0", hidden=True)] = False,
) -> None:
    """Run one more rank of a tensor-parallel model, as with torchrun ... -m headrace.rank."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise typer.BadParameter(f"the address is {address!r}; it must be HOST:PORT")
    if local:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to act on
    logging.basicConfig(format="%(message)s")
    _log.setLevel(logging.CRITICAL if local else logging.INFO)
    logging.getLogger("headrace.ops.cuda").setLevel(logging.WARNING)

    lifeline = _connect(host.strip("[]"), int(port), 0 if local else JOIN_SECONDS)
    inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_hold_on, args=[lifeline, inbox], daemon=True).start()
    try:
        _serve(lifeline, inbox, model, verify=not local)
    except Exception as error:
        reason = str(error) if isinstance(error, HeadraceError) else first_line(error)
        time.sleep(_BLAME_SECONDS)
        try:
            lifeline.send({"failure": reason})
        finally:
            _leave(reason)


def _connect(host: str, port: int, patience: float) -> Lifeline:
    deadline = time.monotonic() + patience
    _log.info("Joining rank 0 at %s, port %d", host, port)
    while True:
        try:
            lifeline = Lifeline(socket.create_connection((host, port), timeout=5))
            lifeline.send(greeting())
            return lifeline
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                _leave(f"no rank 0 answers there ({error}); check its --master-addr and --nnodes")
            time.sleep(BEAT_SECONDS)


def _hold_on(lifeline: Lifeline, inbox: "queue.SimpleQueue[dict[str, Any]]") -> None:
    def respond(message: dict[str, Any]) -> dict[str, Any]:
        if "end" in message:
            _leave(message["end"])
        if "round" not in message:
            inbox.put(message)
        return {}

    lifeline.answer(respond)
    _leave("rank 0 is gone")


def _serve(
    lifeline: Lifeline, inbox: "queue.SimpleQueue[dict[str, Any]]", model: str | None, verify: bool
) -> None:
    # Slow to import, and by now this process ends with rank 0 whatever it is doing.
    import torch

    from headrace.engine.startup.backend import backend_for
    from headrace.models.families import read_decoder
    from headrace.models.loader import TunedModel
    from headrace.options import EngineOptions
    from headrace.parallel.follower import follow
    from headrace.parallel.group import CONNECT, Group, distributed
    from headrace.parallel.sharded import ShardedModel, fingerprint
    from headrace.store.source import Source
    from headrace.weights.sharding import Shard

    invitation = inbox.get()
    rank, size = invitation["rank"], invitation["size"]
    gpu, neighbours = int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    # Counting only this host's ranks, which are those that share its cores and memory.
    own = {"tensor_parallel_size": neighbours, **({"model": model} if model else {})}
    options = EngineOptions(**invitation["options"] | own)
    source = Source.fetch(options)
    backend = backend_for(options, source.folder, gpu)
    torch.set_num_threads(1)
    decoder, files = read_decoder(source.folder), source.weights(verify)
    shard, length = Shard(rank, size), invitation["options"]["max_model_len"]
    tuned = TunedModel.load(decoder, files, options.quantization, backend, length, shard)
    lifeline.send({"fingerprint": fingerprint(decoder, files)})

    inbox.get()
    store = distributed.TCPStore(lifeline.peer_ip, invitation["store_port"], timeout=CONNECT)
    group = Group(store, rank, size, lifeline.own_ip, backend.device.torch_device, lambda _: None)
    _log.info("Serving as rank %d of %d: %s", rank, size, backend.description)
    follow(group, ShardedModel(tuned), backend, neighbours)


def _leave(failure: str | None) -> NoReturn:
    """At once, since the main thread may be in a collective that will never end."""
    if failure:
        _log.error("headrace: %s", failure)
    sys.stderr.flush()
    os._exit(1 if failure else 0)


if __name__ == "__main__":
    typer.run(main)
