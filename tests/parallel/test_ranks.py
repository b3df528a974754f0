"""Real ranks, as processes on gloo, under the Python API."""

import gc
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from headrace import LLM, EngineError, ModelError, RaggedEngine, SamplingParams
from scripts.server import Ports
from tests.support.checkpoints import edit_tensors, tiny_gemma3, tiny_llama
from tests.support.cuda import assert_same_answers, cpu_llm, cuda_llm
from tests.support.engines import random_prompt, stats
from tests.support.lora import random_adapter
from tests.support.ranks import followers

PROMPTS = [random_prompt(length) for length in (5, 40, 70)]
CRAMPED = {"kv_cache_tokens": 160, "max_num_batched_tokens": 23, "max_model_len": 100}


def test_ranks_give_one_ranks_tokens_the_same_bits_in_any_batch_and_end_with_the_engine(tmp_path):
    folder = tiny_gemma3(tmp_path)
    llm = LLM(folder, dtype="float32", tensor_parallel_size=2, speculative=folder, **CRAMPED)
    # All are admitted, and outgrow the cache together however many drafts each step takes.
    prompts = [random_prompt(length) for length in (5, 12, 30)]
    params = SamplingParams(max_tokens=70, logprobs=1, prompt_logprobs=0, temperature=0.7, seed=1)
    together = llm.generate(prompts, params)
    assert_same_answers(together, LLM(folder, dtype="float32").generate(prompts, params))
    assert together == [llm.generate([prompt], params)[0] for prompt in prompts]
    assert stats(llm).preemptions > 0

    [follower] = followers(psutil.Process())
    ranks = (psutil.Process(), follower)
    listening = {
        c.laddr.ip for each in ranks for c in each.net_connections() if c.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}
    del llm
    gc.collect()
    assert not follower.is_running()


def test_adapters_reach_every_rank_as_they_take_turns(tiny, tmp_path):
    adapters = {n: random_adapter(tiny, tmp_path / n, ord(n), r=ord(n) - 90) for n in "abc"}
    options = {"dtype": "float32", "lora_modules": adapters, "max_loras": 2}
    llm, prompts = LLM(tiny, tensor_parallel_size=2, **options), [*PROMPTS, PROMPTS[1]]
    params = [SamplingParams(max_tokens=5, logprobs=1, lora_name=name) for name in (*"abc", "")]
    together = llm.generate(prompts, params)
    assert_same_answers(together, LLM(tiny, **options).generate(prompts, params))
    assert together == [llm.generate([p], each)[0] for p, each in zip(prompts, params, strict=True)]
    assert stats(llm).lora_loads > 3
    del llm
    gc.collect()


def test_every_rank_rounds_as_rank_0_does(tmp_path):
    """Without its share of the int8 cache's error, the result would be far from one rank's."""
    folder, step = tiny_llama(tmp_path, num_hidden_layers=1), ([0], [PROMPTS[2]])
    exact = RaggedEngine(folder, dtype="float32").put(*step)
    one, two = (
        RaggedEngine(
            folder, dtype="float32", kv_cache_dtype="int8", tensor_parallel_size=ranks
        ).put(*step)
        for ranks in (1, 2)
    )
    assert (two - one).norm() < 0.05 * (exact - one).norm()


def test_the_ragged_engine_runs_an_export_and_exports_the_whole_model(tiny, tmp_path):
    whole = RaggedEngine(tiny)
    whole.serialize(tmp_path / "first")
    engine = RaggedEngine(tmp_path / "first", tensor_parallel_size=2)
    for step in (([0, 1], PROMPTS[:2]), ([1, 2], [[7], PROMPTS[2]])):
        torch.testing.assert_close(engine.put(*step), whole.put(*step), atol=0.03, rtol=0)
    engine.serialize(tmp_path / "second")
    again = RaggedEngine(tmp_path / "second").put([0], PROMPTS[:1])
    assert again.equal(RaggedEngine(tiny).put([0], PROMPTS[:1]))


@pytest.mark.slow
@pytest.mark.triton_kernels
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it takes two GPUs, or the interpreter")
@pytest.mark.parametrize("kernels", [True, False])
def test_the_gpu_path_runs_a_step_ahead_on_every_rank(tiny, kernels):
    llm = cuda_llm(tiny, tensor_parallel_size=2, gpu_kernels=kernels)
    params = SamplingParams(max_tokens=4, logprobs=0)
    prompts = [[5, 300], [200] * 5]
    assert_same_answers(llm.generate(prompts, params), cpu_llm(tiny).generate(prompts, params))
    assert llm.engine.runs_ahead


@pytest.mark.slow
@pytest.mark.triton_kernels
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it takes two GPUs, or the interpreter")
def test_a_kernel_that_fails_on_another_rank_shows_in_the_metrics(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['headrace.ops.cuda.kernels.activate'] = None"
    )
    monkeypatch.syspath_prepend(tmp_path)  # which the other rank inherits
    llm = cuda_llm(tiny, tensor_parallel_size=2)
    assert llm.engine.stats().gpu_kernels_failed == 1


@pytest.mark.parametrize(
    ("blow", "reason"),
    [
        (signal.SIGKILL, "is gone"),
        pytest.param(signal.SIGSTOP, "has been silent", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_dies_or_freezes_fails_the_call_and_all_later_ones(tmp_path, blow, reason):
    gc.collect()
    llm = LLM(tiny_llama(tmp_path, num_key_value_heads=3), tensor_parallel_size=3)
    ranks = followers(psutil.Process())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(llm.generate, [5], SamplingParams(context_overflow="roll"))
        while not stats(llm).generated_tokens:
            time.sleep(0.01)
        ranks[0].send_signal(blow)
        with pytest.raises(EngineError, match=rf"rank \d \(at 127.0.0.1\) {reason}"):
            call.result(timeout=30)
    with pytest.raises(EngineError, match="must be restarted"):
        llm.generate([5])
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)


STUCK = """
import sys, time, headrace.rank, headrace.parallel.commands as commands
commands.StepReader.batch = lambda *_: time.sleep(600)
headrace.rank.main(sys.argv[1])
"""


def test_a_rank_that_is_alive_but_stuck_fails_the_call(tiny, monkeypatch):
    monkeypatch.setattr("headrace.parallel.leader._STUCK_SECONDS", 3)
    port = Ports.free().http
    with subprocess.Popen([sys.executable, "-c", STUCK, f"127.0.0.1:{port}"]) as rank:
        try:
            llm = LLM(tiny, tensor_parallel_size=2, nnodes=2, master_port=port)
            with pytest.raises(EngineError, match="stuck in a step"):
                llm.generate([5])
            assert rank.wait(30) == 1
        finally:
            rank.kill()


FREEZES_ITS_PEER = """
import os, signal, sys, headrace
llm = headrace.LLM(sys.argv[1], tensor_parallel_size=2, nnodes=2, master_port=int(sys.argv[2]))
os.kill(int(sys.argv[3]), signal.SIGSTOP)
llm.generate([5])
"""


@pytest.mark.slow
def test_a_program_can_exit_though_another_host_never_answers(tiny):
    port = str(Ports.free().http)
    with subprocess.Popen([sys.executable, "-m", "headrace.rank", f"127.0.0.1:{port}"]) as rank:
        try:
            command = [sys.executable, "-c", FREEZES_ITS_PEER, tiny, port, str(rank.pid)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=90)
        finally:
            rank.kill()
    assert done.returncode == 1 and "has been silent" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["has another model", "failed: .*nowhere"])
def test_a_rank_on_another_host_that_lacks_the_model_stops_the_start(tiny, tmp_path, problem):
    other, port = tmp_path / "nowhere", Ports.free().http
    if problem == "has another model":
        edit_tensors(
            tiny_llama(other), lambda all: {n: t * (1 + ("v_proj" in n)) for n, t in all.items()}
        )
    command = [sys.executable, "-m", "headrace.rank", f"127.0.0.1:{port}", f"--model={other}"]
    with subprocess.Popen(command) as rank:
        try:
            with pytest.raises(ModelError, match=rf"rank 1 \(at 127.0.0.1\) {problem}"):
                LLM(tiny, tensor_parallel_size=2, nnodes=2, master_port=port)
            rank.wait(30)
        finally:
            rank.kill()
