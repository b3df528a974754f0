"""Time and peak memory for very long prompts, on tiny random models, through Triton's ensemble."""

import random
import re
import string
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace_client import Client, Completion
from scripts.server import HEADRACE, Launched, launched

WINDOW, LAYERS = 256, 2


class Measurement(NamedTuple):
    answer: Completion
    seconds: float
    engine_peak_bytes: int


def write_model(folder: Path, window: int | None) -> Path:
    """A Mistral with a token for each byte, so that a text's length is its token count."""
    config: Any = transformers.AutoConfig.for_model(
        "mistral",
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        max_position_embeddings=2**20,
        sliding_window=window,
        initializer_range=0.15,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


def text_of(tokens: int) -> str:
    return "".join(random.Random(tokens).choices(string.ascii_lowercase + "    ", k=tokens))


def measure(server: Launched, text: str) -> Measurement:
    with Client(f"127.0.0.1:{server.ports.grpc}") as client:
        start = time.perf_counter()
        answer = client.generate(text, max_tokens=4, return_log_probs=True)
        seconds = time.perf_counter() - start
    engine = server.roles()["engine"]
    status = Path(f"/proc/{engine.pid}/status").read_text()
    return Measurement(answer, seconds, 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]))


def main() -> None:
    transformers.logging.disable_progress_bar()
    cases = {None: [131_072], WINDOW: [100_000, 300_000, 1_000_000]}
    print("| Attention | Prompt tokens | Seconds | µs a token | Engine's peak memory |")
    print("|---" * 5 + "|")
    for window, lengths in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [HEADRACE, "serve", write_model(Path(folder), window), "--max-num-seqs=4"]
            with launched(list(map(str, command))) as server:
                for length in lengths:
                    _, seconds, peak = measure(server, text_of(length))
                    print(
                        f"| {f'Window of {window}' if window else 'Full'} | {length:,}"
                        f" | {seconds:.1f} | {seconds / length * 1e6:.1f} | {peak / 1e6:.0f} MB |"
                    )


if __name__ == "__main__":
    main()
