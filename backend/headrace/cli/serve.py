import contextlib
import dataclasses
import json
from typing import TYPE_CHECKING, Any

import typer

from headrace.cli import running
from headrace.cli.arguments import ServerParser
from headrace.cli.resolving import resolved
from headrace.errors import LaunchError
from headrace.gateway.settings import OwnTriton, ServedModel, Settings
from headrace.launch.addresses import DEFAULT_OPENAI_PORT, from_here, listen
from headrace.launch.gateway_process import GatewayProcesses
from headrace.launch.repository import ENSEMBLE, POOLERS, USUAL_NAMES
from headrace.options import ServerOptions
from headrace.system.load_board import board_path
from headrace.text.torchless import keep_torch_out

if TYPE_CHECKING:
    from headrace.launch.members import Member
    from headrace.launch.supervisor import Supervisor

_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": (
        f"/v2/models/{ENSEMBLE}/generate",
        {"text_input": "The capital of France is", "max_tokens": 20},
    ),
    "embed": ("/v1/embeddings", {"input": "The capital of France is Paris.", "dimensions": 8}),
    "score": ("/v1/rerank", {"query": "The capital of France", "documents": ["Rome", "Paris"]}),
}


def serve(context: typer.Context) -> None:
    """Serve models through Triton and the OpenAI API, until Ctrl-C."""
    parser = ServerParser("serve", serve.__doc__, "[MODEL] [flags]")
    options, models = resolved(parser.read(context.args), running.show)
    running.warn_if_exposed(options)
    keep_torch_out()
    # Imported late, so that the other commands start quickly.
    from headrace.launch.supervisor import supervised

    running.interrupt_on_signals()
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(supervised(models, options, running.show))
        openai = start_gateway(stack, supervisor, options)
        try:
            running.show(_banner(supervisor, options, openai))
            supervisor.keep_serving()
        except running.Terminated:
            supervisor.drain(running.drain_deadline(options))
        except KeyboardInterrupt:
            supervisor.drain(deadline=0)  # so that open requests hear why they end


def start_gateway(
    stack: contextlib.ExitStack, supervisor: "Supervisor", options: ServerOptions
) -> str:
    """Returns the URL of the OpenAI API."""
    addresses, members, openai, remark = supervisor.addresses, supervisor.members, None, ""
    ip, port = addresses.gateway
    http = stack.enter_context(listen(ip, port, "http"))
    try:
        if options.openai_port != 0:
            wanted = options.openai_port or DEFAULT_OPENAI_PORT
            openai, port = stack.enter_context(listen(ip, wanted, "openai")), wanted
    except LaunchError as error:
        if options.openai_port:
            raise
        # Nobody asked for this port, so it must not stop a second server on the machine.
        remark = f" alone, since {error}"
    own = OwnTriton(
        http_address=addresses.local("http"),
        metrics_address=addresses.local("metrics"),
        headers=supervisor.guards.gateway_headers,
        other_kinds=_other_kinds(members),
    )
    settings = Settings(
        addresses.local("grpc"),
        tuple(_as_served(each, supervisor.memory_prefix) for each in members),
        options.api_key,
        own,
        origins=tuple(options.origins),
        request_log=members[0].options.request_log,
        otlp_traces_endpoint=members[0].options.otlp_traces_endpoint,
    )
    count = options.api_server_count or supervisor.usual_processes
    supervisor.start_gateway(GatewayProcesses(dataclasses.asdict(settings), http, openai, count))
    return f"http://{from_here(ip, port)}/v1{remark}"


def _as_served(member: "Member", memory_prefix: str) -> ServedModel:
    own, board = tuple(member.triton_models), str(board_path(member.engine, memory_prefix))
    return ServedModel(own[0], member.name, member.options.aliases, member.task, own, board)


def _other_kinds(members: "list[Member]") -> dict[str, str]:
    own = [name for each in members for name in each.triton_models]
    if members[1:]:
        called = ", ".join(each.triton_models[0] for each in members)
        reason = f"this server's Triton models are {called}; there is no "
    else:
        kind = "generates text" if members[0].task == "generate" else "generates no text"
        reason = f"this server's model {kind}, and its Triton model is {own[0]}; there is no "
    return {name: reason + name for name in (*POOLERS.values(), *USUAL_NAMES) if name not in own}


def _banner(supervisor: "Supervisor", options: ServerOptions, openai: str) -> str:
    addresses, members = supervisor.addresses, supervisor.members
    http, (route, body) = f"http://{from_here(*addresses.gateway)}", _EXAMPLES[members[0].task]
    names = (
        each.name + f" ({each.triton_models[0]} in Triton)" * bool(members[1:]) for each in members
    )
    return (
        f"\nReady: {', '.join(names)}\n"
        f"  HTTP     {http}\n"
        f"  gRPC     {addresses.local('grpc')}\n"
        f"  OpenAI   {openai}\n"
        f"  Metrics  http://{addresses.local('metrics')}/metrics\n\n"
        f"{running.curl(options, http + route, json.dumps(body))}\n"
    )
