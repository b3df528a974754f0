"""The commands of docs/performance.md, as they stand but for the ports."""

import os
import re
import shlex
import subprocess

from scripts.generate import ROOT
from scripts.server import HEADRACE


def documented(program, triton):
    page = (ROOT / "docs" / "performance.md").read_text("utf-8").replace("\\\n", "")
    page = page.replace("127.0.0.1:8001", triton.url)
    page = page.replace("127.0.0.1:8002", f"127.0.0.1:{triton.ports.metrics}")
    commands = re.findall(rf"^{re.escape(program)} .*", page, re.M)
    # A command that left the address out would reach whatever is on the default port.
    assert commands and all(triton.url in command for command in commands)
    return [shlex.split(command) for command in commands]


def run(command, folder=ROOT, **variables):
    path = os.pathsep.join([str(HEADRACE.parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
