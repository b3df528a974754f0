"""Whether the kernels, the graphs and the step-ahead loop give right results on this device."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, logging

from benchmarks.gpu_parts.models import decoder_of, engine_for, generate, random_prompts
from benchmarks.gpu_parts.report import show
from benchmarks.gpu_parts.sizes import TOY, Sizes
from headrace.cache_spec import StateSpec
from headrace.engine.request import Token
from headrace.models.loader import TunedModel
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.coded import Form
from headrace.ops.cuda.device import CudaDevice, Gpu
from headrace.ops.cuda.kernel_set import KernelSet
from headrace.ops.grouped import FLOAT4, FLOAT8, INTEGERS
from headrace.sampling_params import SamplingParams
from headrace.weights.sharding import Shard

# The furthest that a log probability may be from transformers' in float32.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.3}
_TOP_K = 20


def all_pass(device: Gpu, sizes: Sizes) -> bool:
    logging.disable_progress_bar()
    random.seed(0)
    torch.manual_seed(0)
    results = [_kernels_agree(device, sizes)]
    oracle = LlamaForCausalLM(LlamaConfig(**sizes.checked_model)).requires_grad_(False)
    for weight in oracle.parameters():
        if weight.ndim == 2:  # large enough to matter, and exact in every type
            weight.copy_(
                (torch.randn_like(weight) * 1.5 / weight.shape[1] ** 0.5).bfloat16().half()
            )
    with tempfile.TemporaryDirectory() as folder:
        oracle.save_pretrained(folder)
        oracle.to(device.torch_device)
        for dtype in [sizes.dtype] if sizes is TOY else _TOLERANCES:
            for graphs in (False, True):
                backend = CudaBackend(device, dtype, graphs=graphs)
                results.append(_model_agrees(backend, Path(folder), oracle, sizes))
    return all(results)


def _kernels_agree(device: Gpu, sizes: Sizes) -> bool:
    """Other models' shapes. The engines check their own as they start."""
    kernels = KernelSet(device, sizes.dtype)
    heads = [(4, 2, 8, 0)]
    if sizes is not TOY:
        heads = [
            (12, 12, 64, 0),
            (28, 4, 128, 64),
            (32, 8, 80, 30),
            (8, 4, 256, 128),
            (8, 1, 512, 256),
        ]
        kernels.get("gated_delta", StateSpec(16, 32, 128, 128, 4))
        for name in ("rotate_and_store", "latent_attention"):
            kernels.get(name, 17 * 576, 1, 576, 32, True, False)
    for queries, keys, head_dim, pairs in heads:
        shape = (queries + 2 * keys) * head_dim, keys, head_dim, pairs, False, head_dim == 80
        kernels.get("rotate_and_store", *shape)
        for short in (True, False):
            kernels.get("attention", short, head_dim == 64, not short and head_dim == 256, *shape)
        kernels.get("norm", queries, head_dim, False, False, False)
    kernels.get("norm", 1, 768, True, True, True)
    kernels.get("activate", 3072, "gelu_tanh", False)
    kernels.get("grouped_linear", *((2, 8, 8) if sizes is TOY else (32, 1024, 512)), None)
    # As in GPTQ's, FP8's and gpt-oss's checkpoints.
    width = sizes.checked_model["hidden_size"]
    forms = [
        Form(INTEGERS[4], width, 128, torch.float16, True),
        Form(FLOAT8, width, 128, torch.float32, False),
        Form(FLOAT4, width, 32, torch.bfloat16, False),
    ]
    for form in forms[: 1 if sizes is TOY else None]:
        kernels.get("quantized_linear", 16, width, form, True)
        kernels.get("grouped_linear", 2, 16, width, form)
        kernels.get("dequantize", form)
    kernels.get("sample", 99 if sizes is TOY else 50257)
    show(f"Kernels against torch: {kernels.failures or 'right'}")
    return not kernels.failures


def _model_agrees(
    backend: CudaBackend, folder: Path, oracle: torch.nn.Module, sizes: Sizes
) -> bool:
    decoder, files = decoder_of(sizes.checked_model), [folder / "model.safetensors"]
    prompts = random_prompts(sizes.checked_prompts, decoder.shape.vocab_size)
    engine = engine_for(
        TunedModel.load(decoder, files, "none", backend, 4096, Shard()),
        backend,
        max_model_len=4096,
        kv_cache_tokens=8192,
        max_num_seqs=len(prompts),
        max_num_batched_tokens=min(sizes.step_tokens, 512),
    )
    params = SamplingParams(
        max_tokens=sizes.checked_tokens, logprobs=0, temperature=0.8, top_k=_TOP_K, top_p=0.9
    )
    with _no_hidden_waits(backend.device):
        outputs = generate(engine, prompts, params)
    gap = shortfall = 0.0
    for prompt, tokens in zip(prompts, outputs, strict=True):
        rows, chosen = _oracles_view(oracle, prompt, tokens, backend.device.torch_device)
        ours = chosen.new_tensor([token.sample.logprobs[0].logprob for token in tokens])
        gap = max(gap, float((ours - chosen).abs().nan_to_num(torch.inf).max()))
        # How far a chosen token lies outside the likeliest that it was to be drawn from.
        shortfall = max(shortfall, float((rows.topk(_TOP_K).values[:, -1] - chosen).max()))
    right = max(gap, shortfall / 2) < _TOLERANCES[backend.dtype]
    verdict = f"{'right' if right else 'WRONG'} (log probabilities within {gap:.1e})"
    graphs = "graphs" if backend.has_graphs else "no graphs"
    show(f"A model in {backend.dtype} with {graphs}, against transformers: {verdict}")
    return right


def _oracles_view(
    oracle: torch.nn.Module, prompt: list[int], tokens: list[Token], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Its log probabilities at each new token: all of them, and the token's."""
    ids = torch.tensor([*prompt, *(token.sample.token_id for token in tokens)], device=device)
    rows = oracle(ids[None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return rows, rows.gather(1, ids[len(prompt) :, None])[:, 0]


@contextmanager
def _no_hidden_waits(device: Gpu) -> Iterator[None]:
    """torch raises at any call that makes the host wait, but for the events that we wait on."""
    if isinstance(device, CudaDevice):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if isinstance(device, CudaDevice):
            torch.cuda.set_sync_debug_mode("default")
