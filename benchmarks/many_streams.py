"""256 streams through `headrace serve`, from an engine whose GPU does no arithmetic.

The idle GPU takes a fixed time over each step, so it offers a known rate. What counts is whether
that arrives in order, the gaps between a stream's chunks, and the CPU time that a response takes.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import aiohttp
import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.idle import successors
from headrace.launch.repository import ENSEMBLE
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from headrace_client import wire
from scripts.server import Launched, launched, with_engine

TOKENIZER, STREAMS, _PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, "Stream says hello"
_ENGINE = """\
import sys
import threading

sys.path.append({root!r})

from benchmarks.idle import idle_engine
from headrace.triton_models.engine import EngineModel


class TritonPythonModel(EngineModel):
    def build_engine(self, options, gpu):
        return idle_engine(options, {step_seconds})

    def initialize(self, args):
        super().initialize(args)
        [loop] = (each for each in threading.enumerate() if each.name == "headrace-engine")
        with open("loop", "w") as file:
            file.write(str(loop.native_id))
"""
_PROCESSES = ("engine", "Triton", "detokenizer", "gateway")
# For each stream, when each piece of text came. Clients parse afterwards, to leave the cores free.
Chunks = list[list[tuple[float, str]]]


@contextmanager
def idle_server(
    step_seconds: float, *flags: str, root: Path = Path(__file__).parents[1], python: Any = None
) -> Iterator[Launched]:
    command = with_engine(_ENGINE.format(root=str(root), step_seconds=step_seconds), python)
    command += ["serve", TOKENIZER, f"--max-num-seqs={STREAMS}", *flags]
    with tempfile.TemporaryDirectory() as folder, launched(command, cwd=folder) as server:
        yield server


def over_grpc(server: Launched, tokens: int) -> Chunks:
    """All requests share one gRPC stream."""
    with grpc.insecure_channel(f"127.0.0.1:{server.ports.grpc}") as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        metadata = stub.ModelMetadata(wire.metadata_request(ENSEMBLE))
        fields = {"max_tokens": tokens, "stream": True}
        requests = [wire.infer_request(metadata, _PROMPT, fields) for _ in range(STREAMS)]
        for number, request in enumerate(requests):
            request.id = str(number)
        infer = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        call = infer(iter([request.SerializeToString() for request in requests]))
        received = [(time.monotonic(), raw) for raw in call]
    chunks: Chunks = [[] for _ in requests]
    for at, raw in received:
        response = service_pb2.ModelStreamInferResponse.FromString(raw)
        chunks[int(response.infer_response.id)].append((at, wire.completions(response)[0].text))
    return chunks


def over_http(
    path: str, prompt: str, text_of: Callable[[Any], str], server: Launched, tokens: int
) -> Chunks:
    url = f"http://127.0.0.1:{server.ports.http}{path}"
    body = {prompt: _PROMPT, "max_tokens": tokens, "stream": True}

    async def stream(session: aiohttp.ClientSession) -> list[tuple[float, bytes]]:
        async with session.post(url, json=body, raise_for_status=True) as answer:
            return [(time.monotonic(), raw) async for raw in answer.content.iter_any()]

    async def every_stream() -> list[list[tuple[float, bytes]]]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(stream(session) for _ in range(STREAMS)))

    def texts(received: list[tuple[float, bytes]]) -> Iterator[tuple[float, str]]:
        rest = b""
        for at, raw in received:
            *events, rest = (rest + raw).split(b"\n\n")
            yield from ((at, text_of(json.loads(e[6:]))) for e in events if e != b"data: [DONE]")

    return [list(texts(received)) for received in asyncio.run(every_stream())]


ROUTES: dict[str, Callable[[Launched, int], Chunks]] = {
    "gRPC": over_grpc,
    "generate_stream": partial(
        over_http,
        f"/v2/models/{ENSEMBLE}/generate_stream",
        "text_input",
        lambda event: event["text_output"],
    ),
    "OpenAI": partial(
        over_http, "/v1/completions", "prompt", lambda event: event["choices"][0]["text"]
    ),
}


def expected_text(tokens: int) -> str:
    tokenizer = Tokenizer(Source.named(TOKENIZER))
    return tokenizer.decode(successors(tokenizer.encode(_PROMPT)[-1], tokens))


def check_order(chunks: Chunks, expected: str) -> None:
    if any("".join(text for _, text in stream) != expected for stream in chunks):
        raise RuntimeError("text was lost or came out of order")


class Run(NamedTuple):
    tokens_a_second: float
    responses_a_second: float
    gap_ms: float
    # Of CPU time a response: in all, and then in each of the processes.
    microseconds: list[float]


def _spent(server: Launched) -> Counter[str]:
    """The engine's loop is left out: its time goes to tokens, however they are sent."""
    spent: Any = Counter()
    for role, process in server.every_role():
        spent[role] += sum(process.cpu_times()[:2])
        if role == "engine":
            spent[role] -= _loop_seconds(process)
    return Counter(spent)


def _loop_seconds(engine: Any) -> float:
    loop = int(Path(engine.cwd(), "loop").read_text())
    return float(sum(sum(thread[1:]) for thread in engine.threads() if thread.id == loop))


def _run(server: Launched, route: str, tokens: int, expected: str) -> Run:
    before, chunks = _spent(server), ROUTES[route](server, tokens)
    spent = _spent(server) - before
    check_order(chunks, expected)
    gaps = [later[0] - earlier[0] for stream in chunks for earlier, later in pairwise(stream)]
    seconds = max(each[-1][0] for each in chunks) - min(each[0][0] for each in chunks)
    responses = sum(map(len, chunks))
    times = [spent[name] / responses * 1e6 for name in _PROCESSES]
    return Run(
        STREAMS * tokens / seconds,
        responses / seconds,
        1000 * quantiles(gaps, n=20)[-1],
        [sum(times), *times],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--tokens", type=int, default=1000, help="for each stream")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beside", type=Path, help="another checkout with a .venv, to take turns")
    arguments, flags = parser.parse_known_args()
    step, expected = arguments.step_ms / 1000, expected_text(arguments.tokens)
    runs: dict[tuple[str, str], list[Run]] = defaultdict(list)
    with ExitStack() as stack:
        servers = {"this": stack.enter_context(idle_server(step, *flags))}
        if other := arguments.beside:
            other_server = idle_server(step, root=other, python=other / ".venv/bin/python")
            servers["beside"] = stack.enter_context(other_server)
        for _ in range(arguments.rounds):
            for route in ROUTES:
                for name, server in servers.items():
                    runs[route, name].append(_run(server, route, arguments.tokens, expected))
    print(f"Offered: {STREAMS / step:.0f} tokens a second. These are medians.")
    heads = "Route", "Checkout", "Tokens a second", "Responses a second", "P95 gap, ms"
    print(f"| {' | '.join([*heads, 'CPU µs a response', *_PROCESSES])} |")
    print("|---" * 10 + "|")
    for names, each in runs.items():
        columns = zip(*((*run[:3], *run.microseconds) for run in each), strict=True)
        print(f"| {' | '.join([*names, *(f'{median(column):.0f}' for column in columns)])} |")


if __name__ == "__main__":
    main()
