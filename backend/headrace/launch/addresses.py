"""Where the server listens."""

import errno
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from headrace.errors import LaunchError, brief
from headrace.options import ServerOptions


@dataclass(frozen=True)
class Addresses:
    ip: str
    # By Triton's name for the service.
    ports: dict[str, int]

    @classmethod
    def claim(cls, options: ServerOptions) -> "Addresses":
        """Checks that the ports are free. Triton would find out only after loading the model."""
        ports = {"http": options.http_port, "grpc": options.grpc_port}
        ports["metrics"] = options.metrics_port
        if len(set(ports.values())) < len(ports):
            given = ", ".join(f"--{service}-port {port}" for service, port in ports.items())
            raise LaunchError(f"the three ports must differ, but are {given}")
        try:
            found = socket.getaddrinfo(options.host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise _bad_host(options) from None
        family, *_, address = min(found)  # IPv4 first
        ip = str(address[0])
        with ExitStack() as held:
            for service, port in ports.items():
                try:
                    held.enter_context(socket.create_server((ip, port), family=family))
                except OSError as error:
                    if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                        raise _bad_host(options) from None
                    problem = "is in use" if error.errno == errno.EADDRINUSE else "needs privileges"
                    raise LaunchError(
                        f"port {port} on {ip} {problem}; choose another with --{service}-port"
                    ) from None
        return cls(ip, ports)

    def triton_arguments(self) -> list[str]:
        # Without an address Triton binds every interface.
        bound = f"[{self.ip}]" if ":" in self.ip else self.ip
        hosts = {"http": f"ipv6:{self.ip}" if ":" in self.ip else self.ip, "grpc": bound}
        return [
            argument
            for service, port in self.ports.items()
            for argument in (
                f"--{service}-address={hosts.get(service, hosts['http'])}",
                f"--{service}-port={port}",
            )
        ]

    def local(self, service: str) -> str:
        """`host:port`, as a client on this machine reaches it."""
        ip = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.ip, self.ip)
        return f"[{ip}]:{self.ports[service]}" if ":" in ip else f"{ip}:{self.ports[service]}"


def _bad_host(options: ServerOptions) -> LaunchError:
    return LaunchError(
        f"--host is {brief(options.host)}, which is not an address of this machine;"
        " use 127.0.0.1, or 0.0.0.0 for all"
    )
