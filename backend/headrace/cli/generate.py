import sys
from typing import Annotated

import typer

from headrace.cli.talking import (
    ApiKey,
    MaxTokens,
    Seed,
    Temperature,
    TopP,
    TritonModel,
    Url,
    show_stream,
)
from headrace.launch.repository import ENSEMBLE
from headrace_client import DEFAULT_URL, Client


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue; - reads standard input.")],
    url: Url = DEFAULT_URL,
    triton_model: TritonModel = ENSEMBLE,
    api_key: ApiKey = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string; may be repeated.")] = None,
) -> None:
    """Continue a prompt on a running server, printing the text as it comes."""
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    with Client(url, triton_model, api_key) as client:
        stream = client.stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            stop_words=stop,
            exclude_input_in_output=True,
        )
        show_stream(stream, [])
