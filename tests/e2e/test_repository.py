"""`headrace repository`, and two models side by side in one Triton."""

import re
import subprocess

import pytest

from headrace_client import Client
from scripts.server import HEADRACE, launched
from tests.support.checkpoints import SMOLLM
from tests.support.stock_triton import model_process, stock_triton
from tests.support.triton import Triton

ANSWERS = {
    "smol-2.0": ("The capital of France is", " Paris."),
    "counter": ("count", " one two"),
}


def headrace(*arguments, **options):
    return subprocess.run([HEADRACE, *arguments], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def models(scripted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository") / "models"
    for name, model, tokens in (("smol-2.0", SMOLLM, 128), ("counter", scripted.name, 64)):
        flags = [f"--name={name}", f"--kv-cache-tokens={tokens}"]
        done = headrace("repository", model, folder, *flags, cwd=scripted.parent)
        assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
def test_two_models_serve_side_by_side_and_fail_apart(models, tmp_path):
    with stock_triton(models, tmp_path) as (triton, server):
        for name, (prompt, text) in ANSWERS.items():
            for model in (name, f"{name}_unary"):
                assert (
                    triton.generate(model, text_input=prompt, max_tokens=2)["text_output"] == text
                )
            greedy = '{"max_tokens": 2, "temperature": 0}'
            vllm = triton.generate(f"{name}_vllm", text_input=prompt, sampling_parameters=greedy)
            assert vllm["text_output"] == prompt + text
            flags = [f"--url={triton.url}", f"--triton-model={name}", "--max-tokens=2"]
            assert headrace("generate", prompt, *flags).stdout == text + "\n"

        # Each has its own options, and its own metrics. A block holds 16 tokens.
        pools = r'^headrace_kv_blocks_capacity{model="(.*?)".*} (\d+)$'
        blocks = dict(re.findall(pools, triton.metrics_text(), re.M))
        assert blocks == {"smol-2.0_engine": "8", "counter_engine": "4"}

        command = [HEADRACE, "gateway", f"--url={triton.url}", "--triton-model=counter"]
        with launched(command, ["openai"]) as running, Client(triton.url, "smol-2.0") as other:
            gateway = Triton(running.ports)
            fields = {"prompt": "count", "max_tokens": 2, "temperature": 0}
            answer = gateway.openai.completions.create(model="counter", **fields)
            assert answer.choices[0].text == " one two"
            assert health(gateway) == [200] * 3

            model_process(server, "counter_engine").kill()
            assert health(gateway) == [503] * 3
            assert other.is_ready()
            assert other.generate("The capital of France is", max_tokens=1).text == " Paris"

            model_process(server, "smol-2.0_detokenizer").kill()
            assert not other.is_ready()


def health(gateway):
    statuses = []
    for route in ("/health", "/health/ready", "/ping"):
        with gateway.http("openai", route) as response:
            statuses.append(response.status)
    return statuses


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--name=counter"], "already has counter, counter_unary, "),
        (["--name=counter_engine"], "already has counter_engine; give another --name"),
        (["--name=../up"], "--name is '../up'; it must be "),
        (["--name="], "--name is ''; it must be "),
        (["--max-num-seqs=0"], "max_num_seqs is '0'"),
        (["--tensor-parallel-size=7"], "tensor_parallel_size is 7, but "),
        (["--speculative=/no/such/folder"], "'/no/such/folder' is not a folder"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(models, scripted, arguments, message):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in models.parent.rglob("*")}

    before = contents()
    done = headrace("repository", scripted, models, *arguments)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1
    assert contents() == before


def test_a_folder_that_cannot_be_made_is_named(scripted):
    done = headrace("repository", scripted, scripted / "config.json")
    assert done.returncode == 1 and "config.json: Not a directory" in done.stderr


def test_only_the_options_that_were_given_are_written(scripted, tmp_path):
    subprocess.run([HEADRACE, "repository", scripted, tmp_path, "--nnodes=1"], check=True)
    config = (tmp_path / "engine" / "config.pbtxt").read_text()
    assert '"model"' in config and '"nnodes"' in config and '"master_addr"' not in config
