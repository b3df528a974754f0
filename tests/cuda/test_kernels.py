"""What is particular to the GPU's kernels. test_op_cases.py has the rest."""

import random

import numpy as np
import pytest
import torch

from headrace.cache_spec import CacheSpec, Pool, StateSpec
from headrace.ops.batch import Span
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.cuda.kernel_set import KernelSet
from headrace.ops.cuda.tiling import SPLITS
from headrace.ops.sampling import Edits
from headrace.step import BLOCK_TOKENS, Retention
from tests.support.cuda import TOLERANCES, cuda_backend
from tests.support.kernels import (
    after_history,
    assert_attention_matches,
    attend,
    batch_of,
    seeded,
)
from tests.support.op_cases import Target
from tests.support.reference import ReferenceBackend

pytestmark = pytest.mark.triton_kernels
REFERENCE = ReferenceBackend()


def in_float16(kind):
    return Target(cuda_backend(kind, torch.float16), TOLERANCES[torch.float16])


@pytest.fixture(params=["triton", "fallback"])
def kind(request):
    return request.param


@pytest.mark.parametrize(("head_dim", "sharers"), [(7, 1), (16, 20), (256, 2)])
def test_odd_heads_wide_heads_and_more_sharers_than_a_tile_has_rows(kind, head_dim, sharers):
    rng = seeded(head_dim)
    batches = after_history(rng, [Span(0, 70, 2), Span(1, 5, 26)])
    assert_attention_matches(in_float16(kind), rng, head_dim, *batches, 0, sharers)


@pytest.mark.parametrize("length", [1, 26])
@pytest.mark.parametrize("keep", [Retention(), Retention(8300, 4)])
def test_long_histories_are_split_and_merged(monkeypatch, length, keep):
    from headrace.ops.cuda.kernels import attention

    splits, merge = [], attention.merge

    def counted(work, *rest):
        splits.append(int(work.pieces[0, SPLITS]))
        merge(work, *rest)

    monkeypatch.setattr(attention, "merge", counted)
    rng = seeded(length)
    batches = after_history(rng, [Span(0, 8500, length, (keep,)), Span(1, 3, 1, (keep,))])
    assert_attention_matches(in_float16("triton"), rng, 16, *batches, 8, sharers=2)
    assert len(splits) == 1 and splits[0] > 2


def test_a_pool_may_pass_2_to_the_31_elements():
    """On the host, memory that is never touched takes no room."""
    backend, blocks = cuda_backend(dtype=torch.float16), 2**31 // (BLOCK_TOKENS * 64) + 2
    cache, qkv = backend.kv_cache(CacheSpec(1, 64), Pool(0, blocks)), torch.randn(20, 3 * 64).half()

    def in_blocks(backend, cache, *table):
        batch = batch_of([Span(0, 0, 20)], np.array([[table]], np.int32))
        return attend(backend, cache, batch, qkv, None)

    expected = in_blocks(REFERENCE, REFERENCE.kv_cache(CacheSpec(1, 64), Pool(0, 2)), 0, 1)
    result = in_blocks(backend, cache, blocks - 1, blocks - 2)
    torch.testing.assert_close(result, expected, atol=4e-3, rtol=4e-3)
    assert cache.values[-1, 0].cpu().equal(qkv[:16, 128:])


def test_edits_and_rankings_are_those_of_the_host():
    rng, backend = seeded(0), cuda_backend()
    expected, edits = torch.randn(4, 45), Edits()
    logits = expected.to(backend.device.torch_device, copy=True)
    for row in (3, 0):
        edits.bias(row, rng.sample(range(45), 9), torch.randn(9).numpy())
        edits.scale_down(row, rng.sample(range(45), 30), 1.7)
        edits.penalize(row, rng.sample(range(45), 9), 0.5)
        edits.ban(row, [7, 7, 44])
    edits.allow_only(3, random.Random(0).randbytes(8))
    edits.allow_only(1, b"\x81\x0f")
    CpuBackend(1).edit(expected, edits)
    backend.edit(logits, edits)
    torch.testing.assert_close(logits.cpu(), expected)
    assert expected[1].isfinite().nonzero().flatten().tolist() == [0, 7, 8, 9, 10, 11]

    ids, counts = torch.tensor([5, 0, 9, 44]), [3, 0, 99, 1]
    ranked = backend.rank(logits, ids.to(backend.device.torch_device), counts)()
    assert ranked == CpuBackend(1).rank(logits.cpu(), ids, counts)()


@pytest.mark.slow
def test_the_smaller_tiles_of_sm_75_are_right_too():
    device = cuda_backend().device
    device.capability, device.shared_memory = (7, 5), 64 * 1024
    kernels = KernelSet(device, torch.float32)
    kernels.get("gated_delta", StateSpec(1, 2, 20, 40, 4))
    kernels.get("latent_attention", 6 * 24, 1, 24, 4, True, False)
    assert len(kernels.chosen) == 2 and not kernels.failures
