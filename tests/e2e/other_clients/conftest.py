"""Other people's clients run in .venv-clients, and are kept from reaching beyond this machine."""

import os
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
