import socket
import subprocess

import pytest

from headrace import InvalidOptionError
from headrace.launch import addresses
from headrace.options import ServerOptions
from scripts.server import HEADRACE, Ports


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_only_a_public_address_without_a_key_warns(host):
    assert "no --api-key" in addresses.exposure_warning(ServerOptions(host=host))
    assert not addresses.exposure_warning(ServerOptions(host=host, api_key="k"))
    assert not addresses.exposure_warning(ServerOptions(host="localhost"))


def test_serve_shows_the_warning():
    # Equal ports, so that it stops before it binds anything.
    command = [HEADRACE, "serve", "--host=0.0.0.0", "--http-port=9000", "--openai-port=9000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("Warning: --host is 0.0.0.0") and "must differ" in done.stderr


@pytest.mark.parametrize(("api_key", "metrics_ip"), [(None, "127.0.0.2"), ("k", "127.0.0.1")])
def test_with_a_key_the_metrics_port_is_not_public(monkeypatch, api_key, metrics_ip):
    monkeypatch.setattr(addresses, "is_public", lambda ip: ip != "127.0.0.1")
    ports = {f"{name}_port": port for name, port in Ports.free()._asdict().items()}
    claimed = addresses.Addresses.claim(
        ServerOptions(host="127.0.0.2", api_key=api_key, **ports), 1
    )
    expected = {
        "--http-address=127.0.0.1",
        "--http-port=1",
        "--grpc-address=127.0.0.2",
        f"--metrics-address={metrics_ip}",
    }
    assert expected < set(claimed.triton_arguments())


@pytest.mark.parametrize("key", ["", "hunter 2", "hunter\n2", "hünter"])
def test_a_key_that_no_header_can_carry_is_refused_and_not_shown(key):
    with pytest.raises(InvalidOptionError, match="api_key") as caught:
        ServerOptions(api_key=key)
    assert "nter" not in str(caught.value)


def test_a_reserved_port_goes_to_no_other_socket_but_a_server_can_take_it():
    port = Ports.free().http
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    with addresses.listen("127.0.0.1", port, "http") as server:
        assert server.getsockname()[1] == port
