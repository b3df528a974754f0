import contextlib
import inspect
import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.options import EngineOptions, Option, ServerOptions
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


def _parameter(option: Option) -> inspect.Parameter:
    """A parameter that is None unless given, so that the option's variable can apply."""
    details: dict[str, Any] = {
        "help": f"{option.help} Default: {option.shown_default}.",
        "show_default": False,
    }
    if option.name == "model":
        info = typer.Argument(**details)
    elif option.kind is bool and option.default:
        info = typer.Option(f"{option.flag}/--no-{option.flag[2:]}", **details)
    else:
        metavar = "|".join(option.choices) or None
        info = typer.Option(option.flag, metavar=metavar, **details)
    annotation = Annotated[option.kind | None, info]  # type: ignore[name-defined]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=None, annotation=annotation)


_PARAMETERS = [_parameter(each) for each in (*ServerOptions.declared(), *EngineOptions.declared())]
serve.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
