"""Starting where little is allowed: few cores, little shared memory, a full or read-only disk."""

import os
import re
import shlex
import subprocess

import pytest

from headrace_client import ClientError
from scripts.server import HEADRACE, Ports, launched
from tests.support.triton import Triton


def mounting(*mounts):
    """The prefix that runs a command with these mounts, which nobody else sees. It needs root."""
    script = "".join(f"mount {shlex.join(map(str, each))} && " for each in mounts) + 'exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "-"]


def tmpfs(folder, size):
    return ["-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]


def last_word(prefix, model, variables=os.environ):
    command = [*prefix, HEADRACE, "serve", model, *Ports.free().flags()]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.returncode == 1, done.stdout
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.slow
def test_one_core_and_64_mb_of_shared_memory_serve_with_a_warning(talker):
    core = str(min(os.sched_getaffinity(0)))
    prefix = ["taskset", "--cpu-list", core, *mounting(tmpfs("/dev/shm", "64m"))]
    with launched([*prefix, HEADRACE, "serve", talker]) as server:
        log, triton = "".join(server.output), Triton(server.ports)
        assert (
            re.search(r"Engine: 1 \w+ thread,", log) and "Warning: /dev/shm has 64 MiB free" in log
        )
        assert len(triton.client.generate_all(["count"] * 200, max_tokens=20)) == 200
        with pytest.raises(ClientError):
            triton.client.generate_all(["x" * 2**23] * 9)
        triton.assert_healthy()


@pytest.mark.slow
def test_too_little_shared_memory_is_refused_with_what_is_needed(talker):
    line = last_word(mounting(tmpfs("/dev/shm", "4m")), talker)
    assert "/dev/shm has 4 MiB free, and Triton needs 16" in line


@pytest.mark.slow
def test_a_full_temporary_folder_is_named(talker, tmp_path):
    line = last_word(
        mounting(tmpfs(tmp_path, "8k")), talker, os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert str(tmp_path) in line and "No space left" in line


@pytest.mark.slow
@pytest.mark.parametrize("size", ["8k", "200k"])
def test_a_full_cache_disk_is_named(hub, talker, tmp_path, size):
    hub.models, prefix = {"owner/model": {"main": talker}}, mounting(tmpfs(tmp_path, size))
    assert str(tmp_path) in last_word(prefix, "owner/model", hub.variables)


@pytest.mark.slow
def test_it_serves_with_a_read_only_home_and_model(talker, tmp_path):
    prefix = mounting(*(["--bind", "-o", "ro", each, each] for each in (talker, tmp_path)))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    command = [*prefix, HEADRACE, "serve", talker]
    with launched(command, env=variables | {"HOME": str(tmp_path)}, cwd=tmp_path) as server:
        Triton(server.ports).assert_healthy()
