import contextlib
import json
import os

import typer

from headrace.cli import running
from headrace.cli.flags import Parser
from headrace.errors import InvalidOptionError
from headrace.gateway.settings import ServedModel, Settings
from headrace.launch.addresses import DEFAULT_OPENAI_PORT, from_here, listen, resolve
from headrace.launch.repository import ENSEMBLE
from headrace.options import ReportOptions, ServerOptions
from headrace.system.tracing import exporter_for
from headrace_client import DEFAULT_URL, Client, ClientError

_OPTIONS = ("host", "openai_port", "api_key", "allowed_origins", "drain_seconds")


def gateway(context: typer.Context) -> None:
    """Serve the OpenAI API in front of a running Triton."""
    parser = Parser("gateway", gateway.__doc__, "[flags]")
    address = f"Triton's gRPC address. Default: HEADRACE_URL, else {DEFAULT_URL}."
    parser.add_argument(
        "--url", default=os.environ.get("HEADRACE_URL") or DEFAULT_URL, help=address
    )
    one = "The one model to serve. Default: all of Headrace's that are loaded."
    parser.add_argument("--triton-model", default=None, metavar="NAME", help=one)
    parser.helps = {
        "openai_port": f"Port to listen on. Default: {DEFAULT_OPENAI_PORT}.",
        "served_model_name": "The one model's name in the OpenAI API. Default: its name in Triton.",
    }
    given = parser.read_options(context.args, (*_OPTIONS, *ReportOptions.model_fields))
    url, triton_model = given.pop("url"), given.pop("triton_model")
    reports = ReportOptions.resolve({n: given.pop(n, None) for n in ReportOptions.model_fields})
    options = ServerOptions.resolve(given)
    if options.openai_port == 0:
        raise InvalidOptionError("openai_port is 0, which is off; give a port to listen on")
    running.warn_if_exposed(options)
    ip, port = resolve(options.host), options.openai_port or DEFAULT_OPENAI_PORT
    listener = listen(ip, port, "openai")
    from headrace.gateway.server import GatewayServer  # late, so that other commands start quickly

    follows = not (triton_model or reports.served_model_name or reports.aliases)
    triton_model = triton_model or ENSEMBLE
    model = ServedModel(triton_model, reports.served_model_name or triton_model, reports.aliases)
    settings = Settings(
        url,
        (model,),
        options.api_key,
        follows=follows,
        origins=tuple(options.origins),
        request_log=reports.request_log,
        otlp_traces_endpoint=reports.otlp_traces_endpoint,
    )
    if reports.otlp_traces_endpoint:
        exporter_for(reports.otlp_traces_endpoint).shutdown()
    name = f"the models at {url}" if follows else model.name
    running.interrupt_on_signals()
    with contextlib.suppress(KeyboardInterrupt):
        _check_triton(url, triton_model, options.api_key, follows)
        with GatewayServer(settings, listener) as server:
            base = f"http://{from_here(ip, port)}/v1"
            body = json.dumps({"prompt": "The capital of France is", "max_tokens": 20})
            example = running.curl(options, base + "/completions", body)
            try:
                running.show(f"Ready: {name}\n  OpenAI   {base}\n\n{example}")
                server.watch()
            except running.Terminated:
                server.drain(running.drain_deadline(options))


def _check_triton(url: str, model: str, api_key: str | None, follows: bool) -> None:
    """A wrong key or name is an error. A Triton that is not up may only be starting beside us."""
    with Client(url, model, api_key) as client:
        try:
            client.connect()
        except ClientError as error:
            if follows and "unknown model" in str(error):
                return
            if error.status not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                raise
            running.show(f"Warning: requests get status 503 for now, since {error}")
