"""The flags of vLLM's published recipes and guides, on small models of the same families."""

# ruff: noqa: E501

import shlex

import openai
import pytest

from scripts.server import HEADRACE, Ports, launched
from tests.support import checkpoints, vision
from tests.support.checkpoints import PIECES, sentencepiece_tokenizer
from tests.support.lora import random_adapter

_YAML = "kv-cache-dtype: fp8\nasync-scheduling: true\nno-enable-prefix-caching: true\n"
_LONG = {"max_position_embeddings": 2**18}


def text_model(write, **config):
    return lambda to: sentencepiece_tokenizer(write(to, vocab_size=len(PIECES), **_LONG, **config))


LLAMA, GPT_OSS = text_model(checkpoints.tiny_llama), text_model(checkpoints.tiny_gpt_oss)
QWEN, GEMMA = text_model(checkpoints.tiny_qwen3_5_moe), text_model(checkpoints.tiny_gemma4)
LINES = [
    (
        QWEN,
        "{model} -tp 2 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching",
    ),
    (
        QWEN,
        "{model} --max-model-len 262144 --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder --default-chat-template-kwargs.enable_thinking false",
    ),
    (
        vision.tiny_qwen3_5,
        "--model {model} --mm-encoder-tp-mode data --mm-processor-cache-type shm --enable-prefix-caching",
    ),
    (
        GEMMA,
        "{model} --max-model-len 16384 --enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4 --async-scheduling",
    ),
    (
        vision.tiny_gemma4,
        "{model} --gpu-memory-utilization 0.90 --limit-mm-per-prompt image=4,audio=1 --disable_chunked_mm_input",
    ),
    (
        GPT_OSS,
        "{model} --tensor_parallel_size 1 --max-model-len 131072 --max-num-batched-tokens 10240 --max-num-seqs 128 --gpu-memory-utilization 0.85 --no-enable-prefix-caching",
    ),
    (GPT_OSS, """{model} --compilation-config '{{"full_cuda_graph": true}}' --block-size 64"""),
    (
        text_model(checkpoints.tiny_deepseek),
        "{model} --trust-remote-code --tensor-parallel-size 2 --enable_expert_parallel --max-model-len=65536",
    ),
    (
        LLAMA,
        "{model} --config {yaml} --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240",
    ),
    (
        LLAMA,
        """{model} --dtype half --max-model-len 4k --enable-lora --lora-modules sql={adapter} --allowed-origins '["*"]' --served-model-name a b""",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("write", "line"), LINES)
def test_it_serves(tmp_path, write, line):
    model, port = write(tmp_path / "model"), Ports.free().http
    (tmp_path / "c.yaml").write_text(_YAML)
    if "{adapter}" in line:
        random_adapter(model, tmp_path / "adapter")
    words = shlex.split(
        line.format(model=model, yaml=tmp_path / "c.yaml", adapter=tmp_path / "adapter")
    )
    with (
        launched([HEADRACE, "serve", *words, "--port", str(port)], ["grpc", "metrics"]),
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-") as client,
    ):
        for card in client.models.list():
            fields = {"max_tokens": 3, "extra_body": {"ignore_eos": True}}
            messages = [{"role": "user", "content": "count"}]
            answer = client.chat.completions.create(model=card.id, messages=messages, **fields)
            assert (answer.model, answer.usage.completion_tokens) == (card.id, 3)
        assert card.id in (str(model), "sql")
