"""The GPU back end, on a GPU if there is one and else under the interpreter."""

import pytest
import torch

from headrace import LLM
from headrace.engine.startup.backend import find_gpu
from headrace.ops.cuda.backend import CudaBackend
from tests.support.reference import Unchecked

# The interpreter cannot multiply bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * torch.cuda.is_available()
TOLERANCES = {torch.float32: 5e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def cuda_backend(kind="triton", dtype=torch.float32, graphs=False, int8_cache=False):
    backend = CudaBackend(find_gpu(), dtype, graphs, int8_cache)
    backend.kernels = Unchecked(kind, dtype)
    return backend


def cuda_llm(folder, **options):
    """With small steps, since start-up warms up with the largest."""
    settings = {"dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 4}
    return LLM(folder, device="cuda", **settings | {"kv_cache_tokens": 1024} | options)


def graph_replays(llm):
    return llm.engine.runner.forward.replays


def cpu_llm(folder, **options):
    return LLM(folder, dtype="float32", **options)


def assert_same_answers(results, expected):
    """Tokens and ranks are equal. Log probabilities are as close as float32 leaves them."""

    def parts(results):
        outputs = [each for result in results for each in result.outputs]
        scored = [each.logprobs for each in outputs] + [each.prompt_logprobs for each in results]
        entries = [e for each in scored for token in each or () for e in (token or {}).items()]
        exact = [(each.token_ids, each.text, each.finish_reason) for each in outputs]
        return exact, [(token, e.rank) for token, e in entries], [e.logprob for _, e in entries]

    ours, theirs = parts(results), parts(expected)
    assert ours[:2] == theirs[:2]
    assert ours[2] == pytest.approx(theirs[2], abs=1e-3)
