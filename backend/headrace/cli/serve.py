import contextlib
import json
import signal
import sys
from pathlib import Path
from typing import Any

from headrace.cli.flags import give_flags
from headrace.options import EngineOptions, ServerOptions
from headrace.text.torchless import keep_torch_out


def serve(**given: Any) -> None:
    """Start Triton with a model, and serve until Ctrl-C."""
    engine = EngineOptions.resolve({o.name: given[o.name] for o in EngineOptions.declared()})
    options = ServerOptions.resolve({o.name: given[o.name] for o in ServerOptions.declared()})
    keep_torch_out()
    # Imported late, so that the other commands start quickly.
    from headrace.launch.repository import ENSEMBLE
    from headrace.launch.server import serving

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), serving(engine, options, _show) as server:
        http = f"http://{server.addresses.local('http')}"
        body = json.dumps({"text_input": "The capital of France is", "max_tokens": 20})
        _show(
            f"\nReady: {Path(engine.model).name or engine.model}\n"
            f"  HTTP     {http}\n"
            f"  gRPC     {server.addresses.local('grpc')}\n"
            f"  Metrics  http://{server.addresses.local('metrics')}/metrics\n\n"
            f"curl {http}/v2/models/{ENSEMBLE}/generate -d '{body}'\n"
        )
        server.wait()


def _show(text: str) -> None:
    sys.stdout.write(text + "\n")
    sys.stdout.flush()


give_flags(serve, (*ServerOptions.declared(), *EngineOptions.declared()))
