"""What `generate` and `chat` share: their flags, and printing a stream."""

import re
import sys
from typing import Annotated

import typer

from headrace_client import Stream

Url = Annotated[str, typer.Option(envvar="HEADRACE_URL", help="The server's gRPC address.")]
TritonModel = Annotated[str, typer.Option(help="The ensemble's name in Triton.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="HEADRACE_API_KEY", help="The server's key, if it has one.")
]
LoraName = Annotated[str | None, typer.Option(help="One of the server's LoRA adapters.")]
MaxTokens = Annotated[int | None, typer.Option(help="Most tokens to generate.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy; above 0 samples.")]
TopP = Annotated[float | None, typer.Option(help="Sample from this much probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CUT_SHORT = {
    "length": "[cut at --max-tokens]",
    "capacity": "[cut at the server's length limit]",
}


def show_stream(stream: Stream, shown_so_far: list[str]) -> None:
    """Prints the text as it comes, and keeps it where an interrupted caller still has it."""
    reason = None
    with stream:
        for chunk in stream:
            # A model's output must not be able to drive the terminal.
            shown = _CONTROL_CHARACTERS.sub("", chunk.text) if sys.stdout.isatty() else chunk.text
            print(shown, end="", flush=True)
            reason = chunk.finish_reason
            shown_so_far.append(chunk.text)
    print(flush=True)
    if reason in _CUT_SHORT:
        print(_CUT_SHORT[reason], file=sys.stderr)
