"""What a chat model and an embedder keep of their speed when both are busy in one server."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import typer

from benchmarks.pooling import MODELS, inputs_of, through_triton
from benchmarks.sides import ThroughTriton
from benchmarks.workloads import WARM_UP, WORKLOADS
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from headrace_client import Client
from scripts.server import HEADRACE, launched

_TEXTS = 256


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", embedder: str = MODELS[0], rounds: int = 3
) -> None:
    [chat], tokenizer = [w for w in WORKLOADS if w.name == "chat"], Tokenizer(Source.named(model))
    texts, kept = inputs_of(_TEXTS, 0, "embed"), []
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "models.yaml")
        config.write_text(json.dumps({"models": [model, embedder]}))
        # With no prefix cache, the same jobs can run twice.
        command = [str(HEADRACE), "serve", f"--config={config}", "--no-enable-prefix-caching"]
        with (
            launched(command) as server,
            Client(url := f"127.0.0.1:{server.ports.grpc}", "embedder") as client,
            ThreadPoolExecutor(1) as pool,
        ):
            talker = ThroughTriton(url)
            talker.run(WARM_UP.jobs(tokenizer, 0), WARM_UP.concurrency)
            for number in range(rounds):
                jobs = chat.jobs(tokenizer, number)
                chat_alone = talker.run(jobs, chat.concurrency)
                embed_alone = median(through_triton(client, texts)[0] for _ in range(3))
                beside, start = pool.submit(talker.run, jobs, chat.concurrency), time.monotonic()
                batches = 0
                while not beside.done():
                    through_triton(client, texts)
                    batches += 1
                embed_beside = (time.monotonic() - start) / batches
                kept.append((chat_alone / beside.result(), embed_alone / embed_beside))
    of_chat, of_embedder = map(median, zip(*kept, strict=True))
    print(f"Share of its own speed: the chat model {of_chat:.2f}, the embedder {of_embedder:.2f}")


if __name__ == "__main__":
    typer.run(main)
