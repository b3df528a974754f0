import os
import subprocess
import sys

import pytest

from headrace import ModelError
from headrace.engine.startup.sizing import pool_blocks
from headrace.ops.device import HostDevice
from headrace.system.resources import free_memory, usable_cores

GB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: 99 kB\nMemAvailable: {8 * 2**20} kB"}
VERSION_2 = {"proc/self/cgroup": "0::/pod/app"}
VERSION_1 = {"proc/self/cgroup": "4:memory:/hidden\n2:cpu,cpuacct:/hidden"}


def system(root, files):
    for name, content in files.items():
        path = root / (name if name.startswith(("proc", "sys")) else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (VERSION_2 | {"pod/app/cpu.max": "max 100000"}, 8),
        (VERSION_2 | {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        (VERSION_2 | {"pod/app/cpu.max": "20000 100000"}, 1),
        (VERSION_1 | {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        (VERSION_1 | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        (
            {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": "0,4" for n in (0, 4)},
            7,
        ),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cores(system(tmp_path, files)) == cores


def test_threads_follow_real_affinity():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from headrace.system.resources import usable_cores; print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


@pytest.mark.parametrize(
    ("files", "free"),
    [
        (VERSION_2 | {"pod/app/memory.max": "max", "pod/app/memory.current": GB}, 8 * GB),
        (
            VERSION_2
            | {"pod/memory.max": 4 * GB, "pod/memory.current": 3 * GB}
            | {"pod/memory.stat": f"anon 5\ninactive_file {GB}"},
            2 * GB,
        ),
        (
            VERSION_1
            | {"memory/memory.limit_in_bytes": 2 * GB, "memory/memory.usage_in_bytes": GB},
            GB,
        ),
    ],
)
def test_free_memory_is_within_the_containers_limit(tmp_path, files, free):
    assert free_memory(system(tmp_path, MEMINFO | files)) == free


@pytest.fixture
def room(monkeypatch):
    def with_free(size):
        monkeypatch.setattr("headrace.system.resources.free_memory", lambda: size)
        return HostDevice().cache_room()

    return with_free


def test_the_default_pool_is_half_the_free_memory_or_all_that_could_be_used(room):
    assert pool_blocks(None, useful=[400], block_bytes=[10], room=room(1000)) == [50]
    assert pool_blocks(None, useful=[40], block_bytes=[10], room=room(1000)) == [40]
    with pytest.raises(ModelError, match="no memory"):
        pool_blocks(None, useful=[40], block_bytes=[10], room=room(5))


def test_what_a_windowed_group_cannot_use_goes_to_the_other(room):
    assert pool_blocks(None, useful=[400, 4], block_bytes=[10, 50], room=room(1000)) == [30, 4]
