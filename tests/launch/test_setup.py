"""What `make` and the launcher say when the machine lacks something."""

import os
import subprocess
import sys
import sysconfig

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from headrace.errors import LaunchError
from headrace.launch.locate import embedded_triton
from headrace.launch.repository import repository_files
from scripts.generate import ROOT


def setup_error(folder, **variables):
    command = ["bash", ROOT / "scripts" / "setup.sh", "embedded"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and not (folder / ".venv").exists()
    [line] = done.stderr.splitlines()
    return line


def test_a_missing_compiler(tmp_path):
    assert "apt install g++" in setup_error(tmp_path, CXX="no-such-compiler")


def test_no_suitable_python(tmp_path):
    assert "Python 3.10, 3.11 or 3.12 is needed" in setup_error(tmp_path, PYTHON="no-such-python")


def test_a_missing_libpython(tmp_path, monkeypatch):
    hiding = "import sys, sysconfig; sys.base_prefix = sysconfig.get_config_vars()['LIBDIR'] = '.'"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    error = setup_error(tmp_path, PYTHON=sys.executable, PYTHONPATH=str(tmp_path))
    assert "apt install libpython3" in error

    monkeypatch.setitem(sysconfig.get_config_vars(), "LIBDIR", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    with pytest.raises(LaunchError, match="apt install libpython3"):
        embedded_triton(tmp_path)


def test_any_folder_name_stays_text_in_the_configuration():
    name = '/models/a "b" \\ }\n# 龜'
    config = text_format.Parse(
        repository_files({"model": name})["engine/config.pbtxt"], ModelConfig()
    )
    assert config.parameters["model"].string_value == name
