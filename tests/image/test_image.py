"""The real image. Only `make test-image` runs these, after it has built it."""

import json
import os
import shutil

from scripts.server import Ports
from tests.support.checkpoints import SMOLLM
from tests.support.stock_triton import model_process
from tests.support.triton import wait_for

USER = 10001
HUB = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(("HF_HUB_", "SSL_CERT_"))]


def test_it_downloads_a_model_to_its_volume_and_needs_no_network_after(container, tmp_path):
    volume = tmp_path / "volume"
    volume.mkdir()
    os.chown(volume, USER, USER)
    prompt = {"text_input": "The capital of France is", "max_tokens": 2}

    ports = Ports.free()
    first = container([f"{volume}:/data"], HUB, online=True)
    assert first.writable_places() == {"/data", "/tmp"}
    with first.serving("serve", SMOLLM, "--host=127.0.0.1", *ports.flags()) as server:
        assert {each.uids().real for each in [server, *server.children(recursive=True)]} == {USER}
        url = f"http://127.0.0.1:{ports.http}/v2/models/ensemble/generate"
        assert json.loads(first.request(url, prompt)[1])["text_output"] == " Paris."

    variables = [f"HEADRACE_MODEL={SMOLLM}", "HF_HUB_OFFLINE=1", "SAGEMAKER_BIND_TO_PORT=8111"]
    second = container([f"{volume}:/data:ro"], variables)
    with second.serving():
        assert second.request("http://127.0.0.1:8111/ping")[0] == 200
        assert second.health_check().returncode == 0
        _, text = second.request("http://127.0.0.1:8000/v2/models/ensemble/generate", prompt)
        assert json.loads(text)["text_output"] == " Paris."


def test_it_runs_as_sagemaker_runs_it_and_its_health_is_the_engines(container, scripted, tmp_path):
    model, nothing = shutil.copytree(scripted, tmp_path / "model"), tmp_path / "nothing"
    for path in (model, *model.iterdir()):
        path.chmod(0o755)
    nothing.mkdir()
    hosted = container([f"{model}:/opt/ml/model:ro", f"{nothing}:/data:ro"])
    assert hosted.writable_places() == {"/tmp"}
    assert hosted.health_check().returncode == 1

    with hosted.serving("serve") as server:
        assert hosted.health_check().returncode == 0
        # Another address than 127.0.0.1, as it must listen on all of them.
        assert hosted.request("http://127.0.0.2:8080/ping")[0] == 200
        body = {"prompt": "count", "max_tokens": 3, "temperature": 0}
        _, text = hosted.request("http://127.0.0.2:8080/invocations", body)
        assert json.loads(text)["choices"][0]["text"] == " one two three"

        model_process(server, "engine").kill()
        wait_for(lambda: hosted.health_check().returncode == 1)
        assert hosted.request("http://127.0.0.2:8080/ping")[0] == 503


def test_with_no_volume_to_write_to_it_downloads_to_the_temporary_folder(container, tmp_path):
    (tmp_path / "nothing").mkdir()
    bare = container([f"{tmp_path / 'nothing'}:/data:ro"], HUB, online=True)
    done = bare.run("headrace-entrypoint", "repository", SMOLLM, "/tmp/models")
    assert done.returncode == 0, done.stderr
    assert "SmolLM2" in bare.run("ls", "/tmp/huggingface/hub").stdout


def test_it_can_compile_and_load_a_python_extension_as_gpu_kernels_do(container):
    script = """
        mkdir -p "$TRITON_CACHE_DIR" && cd "$TRITON_CACHE_DIR"
        printf '#include <Python.h>\\nint major(void) { return PY_MAJOR_VERSION; }' > a.c
        gcc -shared -fPIC -I"$(python -c 'import sysconfig as s; print(s.get_path("include"))')" a.c
        python -c 'import ctypes; print(ctypes.CDLL("./a.out").major())'
    """
    done = container().run("sh", "-ec", script)
    assert (done.returncode, done.stdout) == (0, "3\n"), done.stderr
