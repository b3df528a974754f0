"""Shards, with threads for ranks and no network."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from headrace import LLM, InvalidOptionError
from headrace.cache_spec import Pool
from headrace.engine.export import export_model
from headrace.models.families import read_decoder
from headrace.models.loader import TunedModel
from headrace.ops.batch import Batch, Span
from headrace.ops.cpu.backend import CpuBackend
from headrace.options import SourceOptions
from headrace.parallel.sharded import ShardedModel
from headrace.step import Retention
from headrace.store.source import Source
from headrace.weights.sharding import Shard
from tests.support import checkpoints, quantized
from tests.support.checkpoints import SMOLLM, oracle, tiny_llama, tiny_model
from tests.support.engines import random_prompt
from tests.support.quantized import CHECKPOINTS, GGUFS
from tests.support.reference import ReferenceBackend

PROMPT = random_prompt(40)


class ThreadGroup:
    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def from_all(self, own):
        self.slots[self.rank] = own.clone()
        self.barrier.wait()
        parts = self.slots[:]
        self.barrier.wait()
        return parts

    def sum(self, rows):
        rows.copy_(sum(self.from_all(rows)))

    def to_rank_0(self, own):
        return self.from_all(own)[: len(self.slots) * (self.rank == 0)]


def sharded_logits(folder, size, backend=lambda: CpuBackend(1), quantization="none", ids=PROMPT):
    source = Source.named(folder)
    decoder, files = read_decoder(source.folder, size), source.weights()
    windows, slots = [each.window for each in decoder.shape.caches], [None] * size
    barrier = threading.Barrier(size, timeout=60)
    tables = np.tile(np.arange(4, dtype=np.int32), (len(windows), 1, 1))
    batch = Batch(ids, [Span(0, 0, 40, tuple(map(Retention, windows)))], tables, [*range(40)])
    forwards = []
    for rank in range(size):
        own, pools = backend(), [Pool(layer, 4) for layer in range(len(windows))]
        shard = Shard(rank, size)
        model = ShardedModel(TunedModel.load(decoder, files, quantization, own, 40, shard))
        forwards.append(model.compile(ThreadGroup(rank, slots, barrier), own, pools, 40, 40))
    with ThreadPoolExecutor(size) as pool:
        return next(pool.map(lambda forward: forward(batch).clone(), forwards))


def gap(logits, folder):
    with torch.no_grad():
        return float((logits - oracle(folder)(torch.tensor([PROMPT])).logits[0]).abs().max())


@pytest.mark.parametrize(
    ("write", "sizes"),
    [
        (lambda folder: tiny_llama(folder, attention_bias=True, mlp_bias=True), (2, 6)),
        (lambda folder: tiny_llama(folder, num_key_value_heads=1, intermediate_size=200), (2, 3)),
        (lambda folder: tiny_model(folder, "qwen3", tie_word_embeddings=True), (2,)),
        (checkpoints.tiny_gemma3, (2,)),
        (checkpoints.tiny_gpt2, (3,)),
        *((write, (2, 6)) for write in checkpoints.MIXTURES + checkpoints.LLAMA_VARIANTS),
        *(
            (write, (2,) if write in checkpoints.HYBRIDS else (2, 6))
            for write in checkpoints.OTHER_BLOCKS
        ),
    ],
)
def test_shards_give_transformers_logits(tmp_path, write, sizes):
    write(tmp_path)
    for size in sizes:
        assert gap(sharded_logits(tmp_path, size), tmp_path) < 1e-3
    assert gap(sharded_logits(tmp_path, sizes[0], ReferenceBackend), tmp_path) < 1e-3


def test_internlm2s_interleaved_heads(tmp_path):
    llama = tiny_llama(tmp_path / "llama", head_dim=12, attention_bias=True)
    folder = checkpoints.as_internlm2(llama, tmp_path / "internlm2", bias=True)
    assert max(gap(sharded_logits(folder, size), llama) for size in (2, 6)) < 1e-3


@pytest.mark.parametrize("model", [*CHECKPOINTS.values(), *GGUFS.values()], ids=lambda p: p.stem)
def test_a_published_quantized_checkpoint_is_cut_anywhere(model):
    whole, cut = (sharded_logits(model, size, ids=quantized.PROMPT) for size in (1, 2))
    assert quantized.error_of(cut, whole) < 1e-5


def exported(folder, quantization):
    source = Source.fetch(SourceOptions(model=str(folder), quantization=quantization))
    export_model(source, target := folder.with_name(quantization))
    return target


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("write", [tiny_llama, checkpoints.tiny_mixtral])
def test_a_quantized_export_is_cut_between_its_groups(tmp_path, write, quantization):
    folder = write(tmp_path / "model", head_dim=64, intermediate_size=300)
    export = exported(folder, quantization)
    logits = sharded_logits(export, 2)
    assert logits.equal(sharded_logits(folder, 2, quantization=quantization))
    # Only the rounding of inputs differs from one rank's.
    whole = sharded_logits(export, 1)
    assert (logits - whole).abs().mean() < (1e-3 if quantization == "int8" else 0.05)


def test_a_quantized_export_that_cannot_be_cut_is_refused(tmp_path):
    with pytest.raises(InvalidOptionError, match=r"cuts layers\.0\.attention_out within a group"):
        sharded_logits(exported(tiny_llama(tmp_path / "model"), "int8"), 2)


def test_each_of_three_ranks_holds_a_third_of_the_weights_and_of_the_cache():
    source = Source.named(SMOLLM)
    decoder = read_decoder(source.folder)

    class Scales(ReferenceBackend):
        held = 0

        def pack_matrix(self, weight, bias=None):
            self.held += weight.nbytes

        def kv_cache(self, spec, pool):
            self.kv_heads = spec.heads

    whole = sum(file.stat().st_size for file in source.weights())
    for rank in range(3):
        scales = Scales()
        model = TunedModel.load(decoder, source.weights(), "none", scales, 40, Shard(rank, 3))
        ShardedModel(model).compile(None, scales, [Pool(0, 1)], 1, 1)
        assert scales.held / whole == pytest.approx(1 / 3, abs=0.002) and scales.kv_heads == 1


@pytest.mark.parametrize(
    ("write", "options", "problem"),
    [
        (tiny_llama, {"tensor_parallel_size": 3}, "is 3, but .*6 heads and 2 KV.*one of 1, 2, 6$"),
        (tiny_llama, {"tensor_parallel_size": 2, "nnodes": 3}, "nnodes is 3; it must divide"),
        (tiny_llama, {"tensor_parallel_size": 2, "master_addr": "0.0.0.0"}, "an address of this"),
        (checkpoints.tiny_cohere2, {"tensor_parallel_size": 2}, "needs the tuned decoder"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, write, options, problem):
    with pytest.raises(InvalidOptionError, match=problem):
        LLM(write(tmp_path), **options)
