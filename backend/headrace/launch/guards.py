"""Who may use which of Triton's APIs."""

import secrets
from pathlib import Path

# With `health`, which probes must reach without a key, these are all that Triton has.
_SERVING = "metadata,inference,model-config,statistics"
_CONTROL = "shared-memory,model-repository,trace,logging"
_GATEWAY_HEADER = "headrace-gateway"
# Triton's refusal quotes the header's name, which is our only way to say what to do.
_SHUT_HEADER = "control-apis-are-shut-on-a-public-host-unless-the-server-has-an-api-key"


class Guards:
    def __init__(self, api_key: str | None, is_public: bool) -> None:
        self.api_key = api_key
        self._shuts_control = is_public and not api_key
        # Triton's HTTP port takes requests from the gateway alone, which checks the user's key.
        self.gateway_headers = {_GATEWAY_HEADER: secrets.token_hex(16)}
        self._unknown = secrets.token_hex(16)

    def arguments(self) -> list[str]:
        gateway, shut = (
            f"{_GATEWAY_HEADER}={self.gateway_headers[_GATEWAY_HEADER]}",
            f"{_SHUT_HEADER}={self._unknown}",
        )
        http = [f"{_SERVING}:{gateway}", f"{_CONTROL}:{shut if self._shuts_control else gateway}"]
        grpc = [f"{_CONTROL}:{shut}"] * self._shuts_control
        grpc += [f"{_SERVING},{_CONTROL}:authorization=Bearer {self.api_key}"] * bool(self.api_key)
        flags = {"--http-restricted-api": http, "--grpc-restricted-protocol": grpc}
        return [f"{flag}={rule}" for flag, rules in flags.items() for rule in rules]

    def erase_from(self, pid: int) -> None:
        """Triton takes secrets only as arguments, which any user can read. Once it has read them
        itself, they are overwritten in its memory. Raises OSError where that is not allowed.
        """
        process = Path("/proc", str(pid))
        start = int((process / "stat").read_text().rpartition(")")[2].split()[45])
        line = (process / "cmdline").read_bytes()
        with (process / "mem").open("r+b", buffering=0) as memory:
            for argument in map(str.encode, self.arguments()):
                flag, _, rule = argument.partition(b"=")
                if (place := line.find(argument)) >= 0:
                    memory.seek(start + place + len(flag) + 1)
                    memory.write(b"*" * len(rule))
