"""Runs what scripts/build_image.sh built as a container engine would, from its own settings."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

IMAGE = "localhost/headrace-test"
# buildah mounts these, and cannot create them once the root is read-only.
_MOUNT_POINTS = ("etc/hosts", "etc/hostname", "etc/resolv.conf")


def _buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


class Container:
    """Its root is read-only. As with Docker's --tmpfs, nothing in /tmp can be executed."""

    def __init__(self, name, options, network):
        self._config = json.loads(_buildah("inspect", "--type=image", IMAGE))["Docker"]["config"]
        root = Path(_buildah("mount", name))
        for point in _MOUNT_POINTS:
            (root / point).touch()
        (root / "opt/ml/model").mkdir(parents=True)
        # buildah itself writes in /run, which only root can.
        mounts = 'mount -o remount,bind,ro "$0"; mount -t tmpfs -o mode=755 run "$0/run"; exec "$@"'
        self._prefix = [
            *(["nsenter", f"--net=/run/netns/{network}"] if network else []),
            *("unshare", "--mount", "sh", "-ec", mounts, root),
            *("buildah", "run", "--isolation=chroot", *options, name, "--"),
        ]

    def run(self, *command):
        return subprocess.run([*self._prefix, *command], capture_output=True, text=True)

    def health_check(self):
        return self.run(*self._config["Healthcheck"]["Test"][1:])

    def request(self, url, body=None):
        """The status and the body."""
        data = [] if body is None else ["--json", json.dumps(body)]
        done = self.run("curl", "--silent", "--noproxy", "*", "-w", "\n%{http_code}", *data, url)
        text, _, status = done.stdout.rpartition("\n")
        return int(status), text

    def writable_places(self):
        own = ["(", "-path", "/proc", "-o", "-path", "/sys", "-o", "-path", "/dev", ")", "-prune"]
        found = self.run(
            "find", "/", *own, "-o", "!", "-type", "l", "-writable", "-print", "-prune"
        )
        return set(found.stdout.split())

    @contextmanager
    def serving(self, *arguments):
        """Gives the entry point's process, once ready. SIGTERM to it must then end everything."""
        entry = self._config["Entrypoint"]
        command = [*self._prefix, *entry, *(arguments or self._config["Cmd"])]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as runner:
            assert any(line.startswith("Ready") for line in runner.stdout), "it did not start"
            processes = psutil.Process(runner.pid).children(recursive=True)
            first = next(each for each in processes if each.name() == entry[0])
            try:
                yield first
            finally:
                first.terminate()
                _, left = psutil.wait_procs(first.children(recursive=True), timeout=10)
                for each in left:
                    each.kill()
            assert not left and runner.wait() == 0


@pytest.fixture
def container(tmp_path):
    """Makes a container. Unless `online`, it has a network of its own, with only loopback."""

    def make(volumes=(), variables=(), online=False):
        name = _buildah("from", "--pull-never", IMAGE)
        made.callback(_buildah, "rm", name)
        if any(each.split(":")[1] == "/data" for each in volumes):
            # Of the image's volume and a given one at the same place, buildah mounts either.
            _buildah("config", "--volume=/data-", name)
        network = None if online else f"headrace-{secrets.token_hex(4)}"
        if network:
            subprocess.run(["ip", "netns", "add", network], check=True)
            made.callback(subprocess.run, ["ip", "netns", "delete", network], check=True)
            subprocess.run(["ip", "-netns", network, "link", "set", "lo", "up"], check=True)
        temporary = tmp_path / name
        temporary.mkdir()
        temporary.chmod(0o1777)
        options = [f"--volume={each}" for each in (f"{temporary}:/tmp:noexec", *volumes)]
        return Container(name, options + [f"--env={each}" for each in variables], network)

    with ExitStack() as made:
        yield make
