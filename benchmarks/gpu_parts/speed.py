"""The card's limits, and how near the engine comes to them. Targets are for one H100."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_parts import models
from benchmarks.gpu_parts.sizes import Sizes
from headrace.execution.runner import Pending
from headrace.models.decoder import Decoder
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.card import Card, StandIn
from headrace.ops.cuda.feed import Feed, Mirror
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.interface import Batch, Span
from headrace.sampling_params import SamplingParams
from headrace.step import BLOCK_TOKENS, StepPlan, blocks_for

# Left beside the cache for a step, where the layers are chosen to fit.
_STEP_BYTES = 6e9


class Bench:
    def __init__(self, card: StandIn, sizes: Sizes) -> None:
        self._card, self._sizes = card, sizes
        self._backend = CudaBackend(card, sizes.dtype)
        self._architecture = models.architecture_of(sizes.model)
        self._shape = self._architecture.shape

        memory = self._random(sizes.probe_bytes // sizes.dtype.itemsize)
        copy, square = torch.empty_like(memory), self._random(*[sizes.probe_side] * 2)
        read, copied = self._seconds(memory.sum), self._seconds(lambda: copy.copy_(memory))
        self._bandwidth = memory.nbytes * max(1 / read, 2 / copied)
        self._matrix_rate = 2 * len(square) ** 3 / self._seconds(lambda: square @ square.T)
        _show("Memory", self._bandwidth / 1e9, "GB/s")
        _show("Matrix products", self._matrix_rate / 1e12, "TFLOP/s")

    def attention(self) -> None:
        tokens, shape = self._sizes.attention_tokens, self._shape
        table = np.random.default_rng(0).permutation(blocks_for(tokens)).astype(np.int32)
        batch = Batch([0] * tokens, [Span(0, 0, tokens)], table[None, None], [])
        ops = CudaOps(Feed(Mirror(self._card, batch), batch), self._backend.kernels)
        cache = self._backend.kv_cache(0, len(table), shape.kv_heads, shape.head_dim)
        qkv = self._random(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        rotation = ops.rotation([1.0] * (shape.head_dim // 2))
        ops.rotate_and_store(qkv, rotation, cache)
        seconds = self._seconds(lambda: ops.attention(qkv, rotation, cache, shape.head_dim**-0.5))
        if failures := self._backend.kernels.failures:
            raise RuntimeError(f"kernels failed their checks: {failures}")
        rate = 2 * shape.heads * shape.head_dim * tokens**2 / seconds
        _show(f"Causal attention over {tokens} tokens", rate / 1e12, "TFLOP/s", "480")

    def stream(self) -> None:
        prompt, new = self._sizes.stream
        seconds, limit = self._run(self._decoder, 1, prompt, new)
        _show("One stream", new / seconds, f"tok/s, {limit / seconds:.0%} of the limit", "165")

    def batch(self) -> None:
        streams, (prompt, new) = self._sizes.streams, self._sizes.batch
        seconds, limit = self._run(self._decoder, streams, prompt, new)
        unit = f"% of the limit, {streams * new / seconds:.0f} tok/s"
        _show(f"{streams} streams, {prompt} in and {new} out", 100 * limit / seconds, unit, "80")

    def prompt(self) -> None:
        seconds, limit = self._run(self._decoder, 1, self._sizes.prompt, 1)
        unit = f"s, {limit / seconds:.0%} of the limit"
        _show(f"A prompt of {self._sizes.prompt} tokens", seconds, unit, "48")

    def million(self) -> None:
        tokens, decoder = self._sizes.million, self._decoder
        room = self._backend.cache_room().most - _STEP_BYTES * isinstance(self._card, Card)
        layers = min(len(decoder.layers), int(room // (tokens * self._token_bytes)))
        decoder = models.with_layers(decoder, layers)
        seconds, _ = self._run(decoder, 1, tokens, 1)
        whole = StepPlan(starts=[0], lengths=[tokens], samples=[True])
        rate = self._work(decoder, whole)[1] / seconds
        what = f"A prompt of {tokens} tokens on {layers} layers, in {seconds:.0f} s"
        _show(what, rate / 1e12, "TFLOP/s", "450")

    @cached_property
    def _decoder(self) -> Decoder:
        return models.random_decoder(self._architecture, self._backend)

    @property
    def _token_bytes(self) -> int:
        """In one layer's cache."""
        shape = self._shape
        return self._backend.kv_block_bytes(shape.kv_heads, shape.head_dim) // BLOCK_TOKENS

    def _run(self, decoder: Decoder, streams: int, prompt: int, new: int) -> tuple[float, float]:
        """The seconds taken, and the fewest in which the card could have run the same steps."""
        intake, engine = parts = models.engine_for(
            decoder,
            self._backend,
            max_model_len=prompt + new,
            kv_cache_tokens=streams * (prompt + new + BLOCK_TOKENS),
            max_num_seqs=streams,
            max_num_batched_tokens=self._sizes.step_tokens,
        )
        warm_up = models.random_prompts([min(prompt, 64)] * streams, intake.vocab_size)
        models.generate(parts, warm_up, SamplingParams(max_tokens=min(new, 8)))
        plans, runner = list[StepPlan](), engine._runner
        launch = runner.launch

        def recorded(plan: StepPlan) -> Pending:
            plans.append(plan)
            return launch(plan)

        runner.launch = recorded  # type: ignore[method-assign]
        prompts = models.random_prompts([prompt] * streams, intake.vocab_size)
        start = time.perf_counter()
        models.generate(parts, prompts, SamplingParams(max_tokens=new))
        seconds = time.perf_counter() - start
        work = [self._work(decoder, plan) for plan in plans]
        limit = sum(max(size / self._bandwidth, flops / self._matrix_rate) for size, flops in work)
        return seconds, limit

    def _work(self, decoder: Decoder, plan: StepPlan) -> tuple[float, float]:
        """The bytes and the FLOPs that a step cannot do without."""
        shape, layers = decoder.architecture.shape, len(decoder.layers)
        starts, lengths = np.array([plan.starts, plan.lengths], np.float64)
        outputs, head = sum(plan.samples), decoder.head.weight.numel()
        # After the last attention, only the rows that sample go on.
        last = decoder.layers[-1]
        tail = sum(each.weight.numel() for each in (last.attention_out, last.mlp_in, last.mlp_out))
        body = shape.token_work - tail
        weights = (body + (tail + head) * (outputs > 0)) * self._sizes.dtype.itemsize
        pairs = (lengths * (starts + (lengths + 1) / 2)).sum()
        products = body * lengths.sum() + (tail + head) * outputs
        products += 2 * layers * shape.heads * shape.head_dim * pairs
        return weights + layers * self._token_bytes * (starts + lengths).sum(), 2 * products

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._sizes.dtype, device=self._card.device)

    def _seconds(self, work: Callable[[], Any]) -> float:
        """For one call, in the best of three rounds."""
        rounds, marker = [], self._random(1).float()
        work()
        for _ in range(3):
            self._card.download(marker)()
            start = time.perf_counter()
            for _ in range(self._sizes.repeats):
                work()
            self._card.download(marker)()
            rounds.append((time.perf_counter() - start) / self._sizes.repeats)
        return min(rounds)


def _show(what: str, figure: float, unit: str, target: str = "") -> None:
    print(f"{what}: {figure:.4g} {unit}" + f" (target {target})" * bool(target), flush=True)
