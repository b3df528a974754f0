"""Starting and stopping: `headrace serve`, a stock tritonserver, and installed packages."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest

from headrace.launch.locate import embedded_triton
from scripts.generate import ROOT
from scripts.server import HEADRACE, Ports, launched
from tests.support.checkpoints import SMOLLM
from tests.support.triton import Triton, is_gone, wait_for


def failure(*arguments, **variables):
    command = [HEADRACE, "serve", *Ports.free().flags(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 1, done.stdout
    [line] = done.stderr.splitlines()
    return line


def test_from_start_to_ctrl_c(tmp_path):
    command = [HEADRACE, "serve", SMOLLM, "--kv-cache-tokens=1024"]
    with launched(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        output, triton = "".join(server.output), Triton(server.ports)
        assert "Loading weights" in output and "CUDA" not in output
        assert all(f"127.0.0.1:{port}" in output for port in server.ports)
        _, url, _, body = shlex.split(
            server.output[-1] if server.output[-1].strip() else server.output[-2]
        )
        assert url == f"http://127.0.0.1:{server.ports.http}/v2/models/ensemble/generate"
        assert triton.generate(**json.loads(body))["text_output"].startswith(" Paris")

        processes = server.processes()
        sockets = [link for process in processes for link in process.net_connections()]
        listening = {link.laddr.ip for link in sockets if link.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"} and listening

        weights, pool = 269e6, 1024 * 46080
        assert sum(process.memory_info().rss for process in processes) < weights + pool + 1.2e9

        regions = {m.path for p in processes for m in p.memory_maps() if "/dev/shm" in m.path}
        stream = triton.client.stream("Once", ignore_eos=True)
        next(iter(stream))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        triton.client.close()
    assert len(processes) == 7 and all(is_gone(process) for process in processes)
    assert regions and not any(Path(region).exists() for region in regions)
    assert not list(tmp_path.glob("headrace-*"))


def test_ctrl_c_while_loading_leaves_no_process(scripted):
    command = [HEADRACE, "serve", scripted, *Ports.free().flags()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        launcher = psutil.Process(process.pid)
        wait_for(lambda: len(launcher.children(recursive=True)) == 5)
        children = launcher.children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (0, b"")
    wait_for(lambda: all(is_gone(child) for child in children), 2)


def test_a_wrong_model_name_is_one_line(tmp_path):
    assert "'owner/no-such-model' is not a folder" in failure(
        "owner/no-such-model", HF_HUB_OFFLINE="1"
    )
    assert "is not a folder, and is no hub id" in failure(tmp_path / "missing")
    assert "has no config.json" in failure(tmp_path)


@pytest.mark.parametrize("service", ["http", "grpc", "metrics", "openai"])
def test_a_busy_port_is_one_line(scripted, service):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = failure(scripted, f"--{service}-port={port}")
    assert (
        line
        == f"headrace: port {port} on 127.0.0.1 is in use; choose another with --{service}-port"
    )


@pytest.mark.slow
def test_a_server_starts_though_the_default_openai_port_is_taken(scripted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        # The real default may belong to another program.
        code = f"import headrace.launch.addresses as a; a.DEFAULT_OPENAI_PORT = {port};"
        code += "from headrace.cli.main import main; main()"
        command = [sys.executable, "-c", code, "serve", scripted, "--verbose", "--api-key=hunter2"]
        with launched(command, services=["http", "grpc", "metrics"], cwd=tmp_path) as server:
            Triton(server.ports, "hunter2").assert_healthy()
    output = "".join(server.output)
    assert f":{server.ports.http}/v1 alone, since port {port} on 127.0.0.1 is in use" in output
    assert "hunter2" not in output


def test_a_failure_inside_triton_is_one_line(scripted):
    line = failure(scripted, "--kv-cache-tokens=1000000000")
    assert line.startswith("headrace: kv_cache_tokens is 1000000000")


@pytest.mark.slow
def test_an_installed_tritonserver_comes_first_and_verbose_shows_its_log(scripted, tmp_path):
    real = embedded_triton(tmp_path)
    installed = tmp_path / "tritonserver"
    libraries = shlex.quote(real.environment["LD_LIBRARY_PATH"])
    installed.write_text(
        f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {shlex.join(real.arguments)} "$@"\n'
    )
    installed.chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with launched([HEADRACE, "serve", scripted, "--verbose"], env=variables) as server:
        assert f"Starting {installed}\n" in server.output
        assert any("Started GRPCInferenceService" in line for line in server.output)
        Triton(server.ports).assert_healthy()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["variables", "parameters"])
def test_the_checked_in_repository_loads_in_a_stock_tritonserver(scripted, tmp_path, source):
    repository = ROOT / "model_repository"
    variables = {"HEADRACE_MODEL": str(scripted), "HEADRACE_MAX_MODEL_LEN": "6"}
    if source == "parameters":
        # Set on the engine alone, they outrank the variables for all three models.
        repository = shutil.copytree(repository, tmp_path / "models")
        file = repository / "engine" / "config.pbtxt"
        file.write_text(file.read_text().replace("KIND_MODEL", "KIND_CPU"))
        with file.open("a") as config:
            for name, value in {"model": scripted, "max_model_len": 6}.items():
                config.write(
                    f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}\n'
                )
        variables = {"HEADRACE_MODEL": str(tmp_path), "HEADRACE_MAX_MODEL_LEN": "100"}
    command, ports, log = embedded_triton(tmp_path), Ports.free(), tmp_path / "log"
    services = ["http", "grpc", "metrics"]
    arguments = [*command.arguments, f"--model-repository={repository}", *ports.flags(services)]
    arguments += [f"--{service}-address=127.0.0.1" for service in services]
    with (
        log.open("w") as output,
        subprocess.Popen(
            arguments, env=command.environment | variables, stderr=output, stdout=output
        ) as server,
    ):
        try:
            wait_for(lambda: "Started Metrics" in log.read_text() or server.poll() is not None, 180)
            assert server.poll() is None, log.read_text()
            answer = Triton(ports).generate(text_input="count")
            unary = Triton(ports).generate("ensemble_unary", text_input="count")
            assert unary["text_output"] == answer["text_output"]
            other = Triton(ports).generate(
                "vllm_model", text_input="wide", return_finish_reason=True
            )
            assert other["finish_reason"] == "length"
        finally:
            server.terminate()
    assert (answer["text_output"], answer["finish_reason"]) == (" one two three four", "capacity")
    assert server.returncode == 0 and "successfully unloaded 'engine'" in log.read_text()
    assert "terminate called" not in log.read_text()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_serves_from_outside_the_checkout(scripted, tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip = tmp_path / "venv" / "bin" / "pip"
    requirement = f"headrace[embedded] @ git+file://localhost{quote(str(ROOT))}"
    if source == "wheel":
        subprocess.run([pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        [wheel] = tmp_path.glob("headrace-*.whl")
        requirement = f"{wheel}[embedded]"
    subprocess.run(
        [pip, "install", "--constraint", ROOT / "constraints.txt", requirement], check=True
    )
    with launched([pip.with_name("headrace"), "serve", scripted], cwd=tmp_path) as server:
        assert Triton(server.ports).generate(text_input="wide")["text_output"] == "龜🫠 done"
        mapped = {m.path for process in server.processes() for m in process.memory_maps()}
        [kernels] = [path for path in mapped if "/headrace/ops/cpu/" in path]
        assert kernels.startswith(str(tmp_path))
    shutil.rmtree(tmp_path / "venv")
