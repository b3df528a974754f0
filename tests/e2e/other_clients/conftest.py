"""Other people's clients run in .venv-clients, and are kept from reaching beyond this machine."""

import os
import select
import socket
import subprocess
from pathlib import Path

import pytest

from scripts.generate import ROOT
from tests.support.docs import run

_PERF_ANALYZER = ROOT / "scripts" / "perf_analyzer.sh"
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads any .env that it finds
    "NO_PROXY": "127.0.0.1",
    "OPENAI_API_KEY": "",
    "PYTHONPATH": str(Path(__file__).with_name("guard")),
}


@pytest.fixture(scope="session")
def programs():
    # Already there under `make test-full`.
    subprocess.run(["make", "--silent", ".venv-clients/.ready"], cwd=ROOT, check=True)
    # It fetches itself the first time, which the guard would stop.
    subprocess.run([_PERF_ANALYZER, "--version"], check=True)
    return ROOT / ".venv-clients" / "bin"


@pytest.fixture
def outside(programs, tmp_path):
    """Runs a command of that environment in `tmp_path`, and gives what it printed."""
    (tmp_path / "perf_analyzer").symlink_to(_PERF_ANALYZER)
    path = os.pathsep.join([str(tmp_path), str(programs), os.environ["PATH"]])
    variables = _QUIET | {"PATH": path, "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    return lambda *command: run(command, tmp_path, **variables)


@pytest.fixture
def alone(programs, tmp_path):
    """Like `outside`, with an empty home and no variable of ours but those given.

    A program that is not Python's has a proxy on loopback for its guard, which must stay unused.
    """
    (home := tmp_path / "home").mkdir()

    def run_alone(*command, **variables):
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
            variables |= dict.fromkeys(("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY"), address)
            variables |= {name: _QUIET[name] for name in ("DO_NOT_TRACK", "NO_PROXY", "PYTHONPATH")}
            variables |= {"HOME": str(home), "PATH": f"{programs}{os.pathsep}{os.defpath}"}
            done = subprocess.run(
                command,
                cwd=home,
                env=variables,
                input="",
                capture_output=True,
                text=True,
                timeout=200,
            )
            assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_alone
