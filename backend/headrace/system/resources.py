"""The cores and memory that this process may really use, container limits included."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask, capped by the cgroup's CPU quota."""
    # Two hardware threads of one core share its arithmetic units, so they count once.
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    allowed = os.sched_getaffinity(0)
    cores = len({_read(root / topology.format(cpu)) or str(cpu) for cpu in allowed})
    for folder in _cgroups(root, "cpu"):
        version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
        quota, period = _read(folder / "cpu.max").split() or version_1
        if quota.isdecimal() and period.isdecimal():
            # Rounded down: a thread over the quota gets the whole group throttled.
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be taken without swapping or passing a cgroup's limit."""
    free = _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            # Cached files count as used, the checkpoint just read among them, but give way.
            stat = _table(folder / "memory.stat")
            kinds = ("active_file", "inactive_file")
            cached = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)
            free = min(free, int(limit) - int(used) + cached)
    return max(free, 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        group = Path(path.lstrip("/"))
        # A container may see its own group at the mount itself, which is the last ancestor.
        yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows}


def allow_many_open_files() -> None:
    """Each open request takes up to three sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
