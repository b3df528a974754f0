"""A first start on a real card either works or says why. A double stands in for torch.cuda."""

import os
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from headrace import LLM, EngineError, InvalidOptionError, SamplingParams
from headrace.engine.loop import EngineLoop
from headrace.engine.startup import backend, model
from headrace.engine.startup.backend import backend_for
from headrace.engine.startup.engine import build_engine
from headrace.errors import ModelError
from headrace.launch import preflight
from headrace.launch.locate import embedded_triton
from headrace.launch.triton_log import TritonLog
from headrace.ops.cuda import backend as cuda
from headrace.ops.cuda.metadata import GraphMetadata
from headrace.ops.cuda.ops import CudaOps
from headrace.options import EngineOptions
from headrace.parallel import group
from headrace.system import gpus
from tests.support import checkpoints
from tests.support.cuda import assert_same_answers, cpu_llm, cuda_llm, graph_replays
from tests.support.cuda_double import CudaDouble
from tests.support.engines import random_prompt, stats
from tests.support.reference import Unchecked

pytestmark = [
    pytest.mark.triton_kernels,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the real thing is here"),
]
PARAMS = SamplingParams(max_tokens=2, logprobs=0)


@pytest.fixture
def double(monkeypatch):
    double = CudaDouble(monkeypatch)
    monkeypatch.setattr(backend, "find_gpu", lambda *_: double.device)
    monkeypatch.setattr(
        cuda.KernelSet, "get", lambda _, *given, **more: Unchecked("triton").get(*given)
    )
    return double


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Its driver's files are there, but this torch cannot use it."""
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr(gpus, "DEVICES", tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def assert_serves_right(llm, folder, lengths=(2,)):
    prompts = list(map(random_prompt, lengths))
    assert_same_answers(llm.generate(prompts, PARAMS), cpu_llm(folder).generate(prompts, PARAMS))


@pytest.mark.slow
@pytest.mark.parametrize("write", [checkpoints.tiny_llama, *checkpoints.OTHER_BLOCKS[2:]])
def test_recorded_graphs_serve_prompts_beside_decodes(double, tmp_path, write):
    llm = cuda_llm(write(tmp_path), max_num_batched_tokens=32, max_num_seqs=2)
    before = graph_replays(llm)
    assert_serves_right(llm, tmp_path, (3, 55))
    assert graph_replays(llm) == before + 3
    assert sum(graph.replays for graph in double.graphs) >= graph_replays(llm)
    assert not llm.engine.vitals.failures and llm.engine.vitals.failure() is None
    double.is_broken = True
    assert "illegal memory access" in llm.engine.vitals.failure()


@pytest.mark.slow
@pytest.mark.parametrize(
    "forbidden", [lambda device, x: x.sum().item(), lambda device, x: device.upload(x.numpy())]
)
def test_a_failed_capture_leaves_a_server_without_graphs(
    double, tiny, monkeypatch, caplog, forbidden
):
    select = CudaOps.select_outputs
    monkeypatch.setattr(
        CudaOps, "select_outputs", lambda ops, x: (forbidden(double.device, x), select(ops, x))[1]
    )
    llm = cuda_llm(tiny)
    assert caplog.text.count("no CUDA graphs, since one could not be recorded") == 1
    assert "not permitted when stream is capturing" in caplog.text and not double.graphs
    assert stats(llm).gpu_graphs_failed == 1 and not double.is_on_capture_stream
    assert_serves_right(llm, tiny)


def test_graphs_that_give_other_logits_are_given_up(tiny, monkeypatch, caplog):
    monkeypatch.setattr(
        cuda.KernelSet, "get", lambda _, *given, **more: Unchecked("fallback").get(*given)
    )
    assert stats(cuda_llm(tiny)).gpu_graphs_failed == 0
    monkeypatch.setattr(
        GraphMetadata, "token_ids", lambda metadata: metadata.tokens[:, 0].clamp(min=0)
    )
    llm = cuda_llm(tiny)  # whose graphs lose the awaited tokens
    assert "no CUDA graphs, since their log probabilities are" in caplog.text
    replays = graph_replays(llm)
    assert_serves_right(llm, tiny)
    assert graph_replays(llm) == replays and stats(llm).gpu_graphs_failed == 1


@pytest.mark.usefixtures("on_fallbacks")
def test_the_check_runs_on_the_engines_thread_and_its_error_ends_the_start(tiny, monkeypatch):
    def check(*_):
        raise RuntimeError(f"on {threading.current_thread().name}")

    monkeypatch.setattr(model, "check_graphs", check)
    options = EngineOptions(
        model=str(tiny), device="cuda", max_num_batched_tokens=2, kv_cache_tokens=16
    )
    monkeypatch.setattr("gc.freeze", lambda: None)
    with pytest.raises(RuntimeError, match="on headrace-engine"):
        EngineLoop(build_engine(options)[1], lambda *_: None, 1)


@pytest.mark.parametrize(
    ("capability", "gib", "write", "dtype", "tokens"),
    [
        ((9, 0), 80, checkpoints.tiny_gemma3, torch.bfloat16, 8192),
        ((7, 5), 16, checkpoints.tiny_llama, torch.float16, 2048),
        ((7, 5), 16, checkpoints.tiny_gemma3, torch.float32, 2048),
    ],
)
def test_defaults_follow_the_card(monkeypatch, tmp_path, capability, gib, write, dtype, tokens):
    device = CudaDouble(monkeypatch, capability, gib).device
    monkeypatch.setattr(backend, "find_gpu", lambda *_: device)
    chosen = backend_for(EngineOptions(device="cuda"), write(tmp_path))
    assert (chosen.dtype, chosen.step_tokens) == (dtype, tokens)


def test_gemma_refuses_float16(tmp_path):
    with pytest.raises(InvalidOptionError, match="'float16', in which this model overflows"):
        cuda_llm(checkpoints.tiny_gemma3(tmp_path), dtype="float16")


def test_a_card_that_torch_cannot_use_is_not_passed_over(tiny, card, monkeypatch):
    with pytest.raises(InvalidOptionError, match=r"has an NVIDIA card, but .* --device cpu"):
        LLM(tiny, device="auto")
    assert not LLM(tiny, device="cpu").engine.runs_ahead
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not LLM(tiny, device="auto").engine.runs_ahead


@pytest.mark.slow
def test_the_launcher_says_so_before_it_fetches_anything(card):
    with pytest.raises(ModelError, match=r"but this torch .* --device cpu"):
        preflight.checked_models(EngineOptions(model="no/such-model", device="auto"))


def test_triton_takes_no_pool_on_any_card(card, tmp_path):
    command = embedded_triton(tmp_path)
    assert {"--cuda-memory-pool-byte-size=1:0", "--allow-gpu-metrics=false"} < {*command.arguments}


def test_an_error_of_cudas_is_the_cause_and_tritons_usual_complaints_are_not():
    log = TritonLog(print, False, {})
    log.read('E0101 00:00:00.000000 1 model.cc:1] "CUDA error: no kernel image is available"')
    log.read('E0101 00:00:00.000000 1 server.cc:1] "CudaDriverHelper has not been initialized."')
    assert "no kernel image is available" in log.cause("Triton could not start")


@pytest.mark.parametrize(
    ("allreduce", "problem"),
    [
        (lambda rows: None, None),
        (lambda rows: rows[0].zero_(), "gave 0 for 1"),
        (lambda rows: threading.Event().wait(1), "gave no answer"),
        (lambda rows: 1 / 0, r"failed \(division by zero"),
    ],
)
def test_nccls_first_sum_is_read_and_has_a_deadline(monkeypatch, allreduce, problem):
    CudaDouble(monkeypatch)
    work, full = SimpleNamespace(wait=lambda: None), torch.full
    nccl = SimpleNamespace(allreduce=lambda rows: (allreduce(rows), work)[1])
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", lambda *_: nccl, raising=False)
    monkeypatch.setattr(torch, "full", lambda *given, device: full(*given))
    monkeypatch.setattr(
        group, "CONNECT", timedelta(seconds=0.3 if problem == "gave no answer" else 9)
    )
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def start():
        return group.Group(
            torch.distributed.HashStore(), 0, 1, "127.0.0.1", torch.device("cuda", 0), print
        )

    if problem is None:
        start().sum(rows := torch.ones(2))
        assert rows.tolist() == [1, 1]
    else:
        with pytest.raises(EngineError, match=f"{problem}.*NCCL_P2P_DISABLE=1"):
            start()
