"""The Compose files, and the dashboard's queries in a Prometheus that scrapes a real server."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from scripts.generate import ROOT
from scripts.server import Ports
from tests.support.programs import program
from tests.support.triton import wait_for

FOLDER = ROOT / "deploy" / "compose"
DASHBOARD = json.loads((FOLDER / "grafana" / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def test_compose_reads_the_files_and_publishes_on_loopback_only():
    files = [f"--file={FOLDER / name}" for name in ("compose.yaml", "gpu.yaml")]
    command = [program("docker-compose"), *files, "config", "--format=json"]
    services = json.loads(subprocess.check_output(command))["services"]
    build = services["headrace"]["build"]
    assert (Path(build["context"]) / build["dockerfile"]).is_file()
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        files = [each["source"] for each in service["volumes"] if each["type"] == "bind"]
        assert all(Path(file).is_file() for file in files)


def test_the_dashboard_shows_the_metrics_that_a_server_exports(script):
    used = set(re.findall(r"headrace_\w+", json.dumps(DASHBOARD)))
    exported = set(re.findall(r"^headrace_\w+", script.metrics_text(), re.M))
    assert used == {name for name in exported if not name.endswith(("_sum", "_count"))}


@pytest.fixture
def prometheus(script, tmp_path):
    """Gives a function from a query to its series."""
    config = (FOLDER / "prometheus.yaml").read_text().replace("5s", "200ms")
    config = config.replace("headrace:8080", f"127.0.0.1:{script.ports.openai}")
    (tmp_path / "prometheus.yml").write_text(config)
    address = f"127.0.0.1:{Ports.free().http}"

    def series(query):
        url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
        with build_opener(ProxyHandler({})).open(url) as response:
            return json.load(response)["data"]["result"]

    def has_scraped_twice():
        with suppress(OSError):
            return series("sum_over_time(up[1m]) >= 2")

    command = [program("prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_for(has_scraped_twice)
            yield series
        finally:
            process.kill()


def test_every_query_of_the_dashboard_finds_its_series(prometheus):
    for query in QUERIES:
        filled = re.sub(r"\$(instance|model)", ".*", query).replace("$__rate_interval", "1m")
        assert len(prometheus(filled)) == 1, query
