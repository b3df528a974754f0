import contextlib
import sys
from typing import Annotated, Any

import typer

from headrace.cli import talking
from headrace.launch.repository import ENSEMBLE
from headrace_client import DEFAULT_URL, Client, ClientError


def chat(
    url: talking.Url = DEFAULT_URL,
    triton_model: talking.TritonModel = ENSEMBLE,
    api_key: talking.ApiKey = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: talking.MaxTokens = 1024,
    temperature: talking.Temperature = None,
    top_p: talking.TopP = None,
    seed: talking.Seed = None,
    lora_name: talking.LoraName = None,
) -> None:
    """Chat with a running server. Ctrl-C stops an answer, /clear starts anew, Ctrl-D leaves."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    fields: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "lora_name": lora_name,
        "exclude_input_in_output": True,
    }
    with Client(url, triton_model, api_key) as client:
        client.connect()
        if interactive:
            print("Ctrl-C stops an answer, /clear starts anew, Ctrl-D leaves.")
        while (line := _read_line("> " if interactive else "")) is not None:
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                pieces: list[str] = []
                try:
                    talking.show_stream(client.stream(messages=asked, **fields), pieces)
                except KeyboardInterrupt:
                    print()
                except ClientError as error:
                    if not interactive:
                        raise
                    print(f"headrace: {error}", file=sys.stderr)
                    continue
                history = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None
