"""Turns declared options into a command's flags."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from headrace.options import Option


def give_flags(command: Callable[..., None], options: Iterable[Option]) -> None:
    """They reach the command's `**given`: None unless given, so that a variable can apply."""
    own = inspect.signature(command).parameters.values()
    parameters = [each for each in own if each.kind is not each.VAR_KEYWORD]
    parameters += map(_parameter, options)
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def _parameter(option: Option) -> inspect.Parameter:
    details: dict[str, Any] = {
        "help": f"{option.help} Default: {option.shown_default}.",
        "show_default": False,
    }
    flag = option.name.replace("_", "-")
    if option.name == "model":
        info = typer.Argument(**details)
    elif option.kind is bool and option.default:
        info = typer.Option(f"--{flag}/--no-{flag}", **details)
    elif option.kind is dict:
        info = typer.Option(f"--{flag}", metavar="NAME=PATH", **details)
    else:
        info = typer.Option(f"--{flag}", metavar="|".join(option.choices) or None, **details)
    taken: Any = list[str] if option.kind is dict else option.kind
    annotation = Annotated[taken | None, info]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(option.name, kind, default=None, annotation=annotation)
