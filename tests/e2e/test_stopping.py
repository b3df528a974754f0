"""SIGTERM, a killed launcher, and unloading."""

import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from headrace.launch.repository import Names, write_repository
from headrace_client import Client, ClientError
from scripts.server import HEADRACE, Ports, launched
from tests.support.checkpoints import SMOLLM
from tests.support.faults import ENDLESS, faulty
from tests.support.stock_triton import model_process, stock_triton
from tests.support.streams import ROUTES, open_stream
from tests.support.triton import Triton, is_gone, wait_for

LONG = {"context_overflow": "roll", "max_tokens": 4000}


def shared_regions(processes):
    return {Path(m.path) for p in processes for m in p.memory_maps() if "/dev/shm" in m.path}


def test_after_sigterm_new_requests_are_refused_and_open_ones_finish(talker, tmp_path):
    with faulty(talker, tmp_path, "--drain-seconds=600") as triton:
        expected, launcher = triton.client.generate("count", **LONG).text, triton.server.process
        processes = triton.server.processes()
        streams = [open_stream(triton, route, **LONG) for route in ROUTES]
        with triton.client.stream("count", **ENDLESS) as last:
            wait_for(lambda: triton.metric("requests_running") == 4)
            launcher.terminate()
            wait_for(lambda: triton.health() == 503 and not triton.client.is_ready())
            with triton.http("http", "/v2/health/ready") as response:
                assert response.status == 503
            launcher.terminate()  # a second one changes nothing
            assert not any(stream.done() for stream in streams)
            with pytest.raises(ClientError, match="shutting down") as refusal:
                triton.client.generate("count")
            assert refusal.value.status == "UNAVAILABLE"
            assert triton.infer_refusal()[0] == 503
            # Unread, or the tokenizer would have found the empty one.
            with pytest.raises(ClientError, match="shutting down"):
                triton.client.generate_all(["x" * 2**20, ""])
            status, headers, _ = triton.complete(prompt="count")
            assert (status, headers["Connection"]) == (503, "close")
            assert [stream.result(240) for stream in streams] == [expected] * 3
            assert launcher.poll() is None
            last.cancel()
        assert launcher.wait(60) == 0
    assert all(map(is_gone, processes))


@pytest.mark.slow
def test_the_last_stream_gets_its_end_before_the_server_goes(talker, tmp_path):
    with faulty(talker, tmp_path, "--drain-seconds=600", "--openai-port=0") as triton:
        streams = [open_stream(triton, route, **LONG) for route in ("grpc", "http")]
        triton.server.process.terminate()
        assert streams[0].result(240) == streams[1].result(240)
        assert triton.server.process.wait(60) == 0


@pytest.mark.slow
def test_what_outlasts_the_grace_period_is_told_why_it_ends(talker, tmp_path):
    with faulty(talker, tmp_path, "--drain-seconds=1") as triton:
        streams = [open_stream(triton, route, **ENDLESS) for route in ROUTES]
        triton.server.process.terminate()
        assert all("shutting down" in str(stream.exception(60)) for stream in streams)
        assert triton.server.process.wait(60) == 0


@pytest.mark.slow
def test_ctrl_c_tells_open_streams_why_they_end(talker, tmp_path):
    with faulty(talker, tmp_path, "--drain-seconds=600") as triton:
        streams = [open_stream(triton, route, **ENDLESS) for route in ROUTES]
        triton.server.process.send_signal(signal.SIGINT)
        assert all("shutting down" in str(stream.exception(60)) for stream in streams)
        assert triton.server.process.wait(60) == 0


@pytest.mark.slow
def test_it_drains_though_nobody_reads_its_log(talker):
    ports = Ports.free()
    command = [HEADRACE, "serve", talker, *ports.flags()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(line.startswith("curl ") for line in launcher.stdout)
            launcher.stdout.close()
            stream = open_stream(Triton(ports), "grpc", **LONG)
        finally:
            launcher.terminate()
        assert stream.result(240) and launcher.wait(60) == 0


def test_a_lone_gateway_drains_too(narrow):
    command = [HEADRACE, "gateway", f"--url={narrow.url}", "--drain-seconds=600"]
    with launched(command, services=["openai"]) as server:
        gateway = Triton(server.ports)
        stream = open_stream(gateway, "openai", **LONG)
        server.process.terminate()
        wait_for(lambda: gateway.health() == 503)
        assert gateway.complete(prompt="count")[0] == 503
        assert stream.result(240) and server.process.wait(60) == 0


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_process_and_no_shared_memory(talker, tmp_path):
    with faulty(talker, tmp_path) as triton:
        processes = triton.server.processes()
        regions, stream = shared_regions(processes), open_stream(triton, "grpc", **ENDLESS)
        triton.server.process.send_signal(signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, processes)), 10)
        assert isinstance(stream.exception(10), ClientError)
    assert regions and not any(region.exists() for region in regions)


@pytest.mark.slow
def test_unloading_gives_the_memory_back_and_reloading_serves_again(tmp_path):
    write_repository(tmp_path / "models", {"model": SMOLLM, "kv_cache_tokens": "1024"})
    flags = ["--model-control-mode=explicit", "--load-model=ensemble"]
    with stock_triton(tmp_path / "models", tmp_path, *flags) as (triton, server):

        def control(action):
            body = {"parameters": {"unload_dependents": True}} if action == "unload" else b""
            with triton.http("http", f"/v2/repository/models/ensemble/{action}", body) as response:
                assert response.status == 200, response.read()

        def resident():
            return sum(each.memory_info().rss for each in [server, *server.children()])

        loaded, unloaded = [], []
        for _ in range(3):
            assert triton.generate(text_input="1, 2, 3,", max_tokens=2)["text_output"] == " 4"
            assert triton.metric("generated_tokens_total") == 2
            loaded.append(resident())
            regions = shared_regions(server.children())
            control("unload")
            wait_for(lambda: not server.children())
            wait_for(lambda regions=regions: not any(region.exists() for region in regions))
            unloaded.append(resident())
            control("load")
    assert max(unloaded) < 0.25 * min(loaded)
    assert unloaded[-1] < unloaded[0] + 20e6 and loaded[-1] < 1.05 * loaded[0]


@pytest.mark.slow
def test_unloading_one_model_under_load_leaves_the_other_serving(talker, tmp_path):
    models, options = tmp_path / "models", {"model": str(talker), "kv_cache_tokens": "4096"}
    for name in ("one", "two"):
        write_repository(models, options, Names.starting_with(name))
    flags = ["--model-control-mode=explicit", "--load-model=one", "--load-model=two"]
    flags += ["--trace-config=level=TIMESTAMPS", "--trace-config=rate=1"]
    flags += [f"--trace-config=triton,file={tmp_path / 'trace'}"]
    with (
        stock_triton(models, tmp_path, *flags) as (triton, server),
        Client(triton.url, "one") as one,
        Client(triton.url, "two") as two,
        launched(
            [HEADRACE, "gateway", f"--url={triton.url}", "--triton-model=one"], ["openai"]
        ) as lone,
    ):

        def control(action, **parameters):
            path, body = f"/v2/repository/models/one/{action}", {"parameters": parameters}
            with triton.http("http", path, body) as response:
                assert response.status == 200, response.read()

        gateway, expected = Triton(lone.ports), two.generate("count", **LONG).text
        for with_steps in (False, True):
            with one.stream("count", **LONG) as leaving, two.stream("count", **LONG) as staying:
                wait_for(
                    lambda: 'running{model="one_engine",version="1"} 1' in triton.metrics_text()
                )
                control("unload", unload_dependents=with_steps)
                assert "".join(piece.text for piece in staying) == expected
                with suppress(ClientError):
                    list(leaving)
            assert gateway.complete(prompt="count")[0] == gateway.health() == 503
            control("load")
            assert gateway.complete(prompt="count")[0] == 200
        # The old engine ends after the new one has begun, and must leave it the metrics.
        with one.stream("count", timeout=40, **ENDLESS) as last:
            next(iter(last))
            old = model_process(server, "one_engine")
            control("unload", unload_dependents=True)
            control("load")
            assert not is_gone(old)
            with pytest.raises(ClientError, match="deadline"):
                list(last)
        wait_for(lambda: is_gone(old))
        assert gateway.complete(prompt="count")[0] == 200
        assert 'blocks_capacity{model="one_engine",version="1"} 256' in triton.metrics_text()
        assert server.poll() is None and two.is_ready()
    assert not re.search("corrupt|Signal \\(", (tmp_path / "log").read_text())
