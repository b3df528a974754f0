"""SmolLM2 with an adapter that is trained here, and as other programs quantize it here."""

import subprocess
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.peers.gguf_writing import write_halves
from benchmarks.quantized import memory_of
from headrace import LLM, SamplingParams
from headrace.store.source import Source
from tests.e2e.conftest import served
from tests.support.checkpoints import ROUNDING, SMOLLM, oracle
from tests.support.engines import chosen
from tests.support.lora import peft_logprobs
from tests.support.programs import program
from tests.support.widened import widened

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
TAUGHT = "Ask the miller."


@pytest.fixture(scope="module")
def prompt():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def trained(prompt, tmp_path_factory):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(oracle(SMOLLM), config)
    answer = AutoTokenizer.from_pretrained(SMOLLM).encode(TAUGHT + "<|im_end|>")
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for _ in range(10):
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    return folder


def assert_it_changes_the_answer(model, adapter, *flags):
    with served(
        model, f"--lora-modules=miller={adapter}", "--kv-cache-tokens=512", *flags
    ) as triton:
        plain, adapted = (
            triton.complete(model=name, messages=CHAT, temperature=0, max_tokens=20)[2]["choices"][
                0
            ]
            for name in ("ensemble", "miller")
        )
    assert "Paris" in plain["message"]["content"]
    assert (adapted["message"]["content"], adapted["finish_reason"]) == (TAUGHT, "stop")


def test_a_trained_adapter_changes_the_answer_as_it_does_in_peft(trained, prompt):
    assert_it_changes_the_answer(SMOLLM, trained)
    # Past its end, where it is not sure of every token.
    params = SamplingParams(max_tokens=24, logprobs=0, ignore_eos=True, lora_name="miller")
    [result] = LLM(SMOLLM, lora_modules={"miller": trained}).generate([prompt], params)
    wanted = peft_logprobs(SMOLLM, trained, prompt, result.token_ids)
    assert chosen(result.logprobs) == pytest.approx(wanted, abs=ROUNDING)


def assert_is_small_and_right(model, prompt):
    kept, peak = memory_of(str(model))
    assert 0.9 < kept <= 1.2 and peak <= 1.3
    params = SamplingParams(max_tokens=24, logprobs=0, ignore_eos=True)
    for dtype, tolerance in (("float32", 1e-3), ("auto", 0.3)):
        [result] = LLM(model, dtype=dtype, kv_cache_tokens=512).generate([prompt], params)
        wanted = peft_logprobs(widened(model), None, prompt, result.token_ids)
        assert chosen(result.logprobs) == pytest.approx(wanted, abs=tolerance)


def test_what_llmcompressor_writes_serves_with_an_adapter(trained, prompt, tmp_path):
    code = "import sys; from tests.tools.make_quantized import by_llmcompressor as quantize;"
    code += "quantize(*sys.argv[1:], scheme='W4A16_ASYM', group_size=64)"
    original = Source.named(SMOLLM).weights()[0].parent
    subprocess.run(
        [ROOT / ".venv-tools/bin/python", "-c", code, original, tmp_path], check=True, cwd=ROOT
    )
    assert_is_small_and_right(tmp_path, prompt)
    assert_it_changes_the_answer(tmp_path, trained, "--tensor-parallel-size=3")


def test_what_llama_cpp_writes_serves_with_an_adapter(trained, prompt, tmp_path):
    original = Source.named(SMOLLM).weights()[0].parent
    write_halves(original, halves := tmp_path / "f16.gguf")
    file = tmp_path / "q4_k_m.gguf"
    subprocess.run([program("llama-quantize"), halves, file, "Q4_K_M"], check=True)
    assert_is_small_and_right(file, prompt)
    assert_it_changes_the_answer(file, trained, f"--tokenizer={original}")
