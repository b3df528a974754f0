import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.cli.flags import give_flags
from headrace.cli.running import (
    Terminated,
    curl,
    drain_deadline,
    interrupt_on_signals,
    show,
    warn_if_exposed,
)
from headrace.errors import LaunchError
from headrace.launch.addresses import DEFAULT_OPENAI_PORT, Addresses, from_here, listen
from headrace.launch.repository import ENSEMBLE
from headrace.options import EngineOptions, ServerOptions
from headrace.text.torchless import keep_torch_out

if TYPE_CHECKING:
    from headrace.gateway.server import GatewayServer


def serve(**given: Any) -> None:
    """Start Triton with a model, and an OpenAI-compatible gateway; serve until Ctrl-C."""
    engine = EngineOptions.resolve({o.name: given[o.name] for o in EngineOptions.declared()})
    options = ServerOptions.resolve({o.name: given[o.name] for o in ServerOptions.declared()})
    warn_if_exposed(options)
    keep_torch_out()
    # Imported late, so that the other commands start quickly.
    from headrace.launch.supervisor import supervised

    interrupt_on_signals()
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        supervisor = running.enter_context(supervised(engine, options, show))
        addresses = supervisor.addresses
        gateway, openai = _start_gateway(running, options, engine.model, addresses)
        http = f"http://{addresses.local('http')}"
        body = json.dumps({"text_input": "The capital of France is", "max_tokens": 20})
        try:
            show(
                f"\nReady: {Path(engine.model).name or engine.model}\n"
                f"  HTTP     {http}\n"
                f"  gRPC     {addresses.local('grpc')}\n"
                f"  OpenAI   {openai}\n"
                f"  Metrics  http://{addresses.local('metrics')}/metrics\n\n"
                f"{curl(options, f'{http}/v2/models/{ENSEMBLE}/generate', body)}\n"
            )
            supervisor.keep_serving()
        except Terminated:
            deadline = drain_deadline(options)
            if gateway:
                gateway.refuse_new_requests()
            supervisor.drain(deadline)
            if gateway:  # its clients may read more slowly than the engine wrote
                gateway.drain(deadline)
        except KeyboardInterrupt:
            supervisor.drain(deadline=0)  # so that open requests hear why they end


def _start_gateway(
    running: contextlib.ExitStack, options: ServerOptions, model: str, triton: Addresses
) -> "tuple[GatewayServer | None, str]":
    """Returns it and its URL, or else why there is none."""
    if options.openai_port == 0:
        return None, "off"
    ip, port = triton.services["http"][0], options.openai_port or DEFAULT_OPENAI_PORT
    try:
        listener = listen(ip, port, "openai")
    except LaunchError as error:
        if options.openai_port:
            raise
        # Nobody asked for this port, so it must not stop a second server on the machine.
        return None, f"off, since {error}"
    from headrace.gateway.app import Settings
    from headrace.gateway.server import GatewayServer

    settings = Settings(
        triton_url=triton.local("grpc"),
        triton_model=ENSEMBLE,
        model_name=options.served_model_name or model,
        api_key=options.api_key,
        metrics_address=triton.local("metrics"),
    )
    return running.enter_context(
        GatewayServer(settings, listener)
    ), f"http://{from_here(ip, port)}/v1"


give_flags(serve, (*ServerOptions.declared(), *EngineOptions.declared()))
