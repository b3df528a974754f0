"""What each of a server's processes holds."""

import os
import socket
import struct
from pathlib import Path

from tests.support.programs import shared_library


class Gauge:
    def __init__(self, folder):
        self._probe = str(folder / "heap")
        library = shared_library(Path(__file__).with_name("heap_probe.cpp"), folder)
        self.environment = os.environ | {"LD_PRELOAD": str(library), "HEAP_PROBE": self._probe}

    def megabytes(self, server, poolers=()):
        roles = server.roles()
        models = ("tokenizer", "engine", "detokenizer", *poolers)
        named = {name: roles[name] for name in ("launcher", "gateway", *models)}
        maps = [each.path for name in models for each in roles[name].memory_maps()]
        regions = {path for path in maps if "/dev/shm" in path}
        # Their own pages: those of shared memory would count twice, as each process touches them.
        sizes = {name: (each := p.memory_info()).rss - each.shared for name, p in named.items()}
        pools = [Path(each) for each in regions if not each.endswith("_load")]
        sizes["shared memory in use"] = sum(map(_in_use, pools))
        sizes["Triton's heap in use"] = self._tritons_heap()
        return {name: size / 1e6 for name, size in sizes.items()}

    def _tritons_heap(self):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(self._probe)
            return struct.unpack("N", probe.recv(8))[0]


def _in_use(region):
    """By the header of Boost's allocator. The file's size only shows the largest moment so far."""
    with region.open("rb") as file:
        *_, allocated, size = struct.unpack("7q", file.read(56))
    assert size == region.stat().st_size, "this Triton's pool has another header"
    return allocated
