"""256 streams through a real Triton, from an engine whose GPU does no arithmetic.

The idle GPU takes a fixed time over each step, so it offers a known rate. What counts is the rate
that arrives, in order, and whether the tokens on their way grow in number.
"""

import argparse
import http.client
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2_grpc

from benchmarks.idle import successors
from headrace.launch.addresses import Addresses
from headrace.launch.guards import Guards
from headrace.launch.locate import find_triton
from headrace.launch.repository import ENSEMBLE, write_repository
from headrace.launch.server import Server
from headrace.launch.triton_log import TritonLog
from headrace.options import ServerOptions
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from headrace_client import wire
from scripts.server import Ports

TOKENIZER, STREAMS, _PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, "Stream {} says hello"
_ENGINE = """\
import sys

sys.path.append({root!r})

from benchmarks.idle import idle_engine
from headrace.triton_models.engine import EngineModel


class TritonPythonModel(EngineModel):
    def build_engine(self, options, gpu):
        return idle_engine(options, {step_seconds})
"""


@contextmanager
def idle_server(source: Source, step_seconds: float) -> Iterator[Addresses]:
    ports = {f"{name}_port": port for name, port in Ports.free()._asdict().items()}
    addresses = Addresses.claim(ServerOptions.resolve(ports), inner_port=ports["http_port"])
    with tempfile.TemporaryDirectory() as name:
        command, models = find_triton(Path(name)), Path(name, "models")
        write_repository(models, {"model": str(source.folder), "max_num_seqs": str(STREAMS)})
        code = _ENGINE.format(root=str(Path(__file__).parents[1]), step_seconds=step_seconds)
        (models / "engine/1/model.py").write_text(code, encoding="utf-8")
        command.arguments.append(f"--model-repository={models}")
        log, guards = TritonLog(lambda _: None, verbose=False), Guards(None, is_public=False)
        server = Server(command, addresses, log, guards, f"{Path(name).name}_")
        try:
            server.wait_until_ready()
            yield addresses
        finally:
            server.stop()


class Receiver(threading.Thread):
    """All requests share one gRPC stream, so that the client leaves the cores to the server."""

    def __init__(self, channel: grpc.Channel, tokens: int) -> None:
        super().__init__(daemon=True)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        metadata = stub.ModelMetadata(wire.metadata_request(ENSEMBLE))
        fields = {"max_tokens": tokens, "stream": True}
        requests = [wire.infer_request(metadata, _PROMPT.format(i), fields) for i in range(STREAMS)]
        for number, request in enumerate(requests):
            request.id = str(number)
        self._call = stub.ModelStreamInfer(iter(requests))
        self.pieces: list[list[wire.Completion]] = [[] for _ in requests]
        self.tokens = self.responses = 0

    def run(self) -> None:
        for response in self._call:
            [piece] = wire.completions(response)
            self.pieces[int(response.infer_response.id)].append(piece)
            self.tokens, self.responses = self.tokens + len(piece.token_ids), self.responses + 1

    def check_order(self, tokenizer: Tokenizer, tokens: int) -> None:
        expected = successors(tokenizer.encode(_PROMPT.format(0))[-1], tokens)
        for pieces in self.pieces:
            if [token for piece in pieces for token in piece.token_ids] != expected:
                raise RuntimeError("tokens were lost or came out of order")
            if "".join(piece.text for piece in pieces) != tokenizer.decode(expected):
                raise RuntimeError("the text is not that of the tokens")


def generated_tokens(addresses: Addresses) -> int:
    with closing(http.client.HTTPConnection(addresses.local("metrics"))) as link:
        link.request("GET", "/metrics")
        text = link.getresponse().read().decode()
    return int(float(re.findall(r"^headrace_generated_tokens_total{.*} (\S+)$", text, re.M)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--tokens", type=int, default=3000, help="for each stream")
    arguments, source = parser.parse_args(), Source.named(TOKENIZER)
    print(f"Offered: {STREAMS / arguments.step_ms * 1000:.0f} tokens a second")
    with (
        idle_server(source, arguments.step_ms / 1000) as addresses,
        grpc.insecure_channel(addresses.local("grpc")) as channel,
    ):
        receiver, looks = Receiver(channel, arguments.tokens), []
        receiver.start()
        while receiver.is_alive():
            looks.append((time.monotonic(), receiver.tokens, receiver.responses))
            backlog = generated_tokens(addresses) - receiver.tokens
            print(f"{looks[-1][0] - looks[0][0]:3.0f} s: {backlog:6} tokens on their way")
            receiver.join(3)
        seconds = time.monotonic() - looks[0][0]
    receiver.check_order(Tokenizer(source), arguments.tokens)
    slowest = min(((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(looks[1:])), default=0)
    print(
        f"Delivered, in order: {receiver.tokens / seconds:.0f} tokens a second from start to end"
        f" ({slowest:.0f} in the slowest 3 s), in {receiver.responses / seconds:.0f} responses a"
        " second"
    )


if __name__ == "__main__":
    main()
