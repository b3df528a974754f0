"""The GPU's limits, and how near the engine comes to them. Targets are for one H100."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch

from benchmarks.gpu_parts import models
from benchmarks.gpu_parts.report import show
from benchmarks.gpu_parts.sizes import Sizes
from headrace.cache_spec import CacheSpec, Pool
from headrace.execution.runner import Pending
from headrace.models.blocks import Attention
from headrace.models.loader import TunedModel
from headrace.ops.batch import Batch, Span
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.device import CudaDevice, Gpu
from headrace.ops.cuda.metadata import AttentionMetadata, DeviceState
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.quantized import QUANTIZATIONS
from headrace.sampling_params import SamplingParams
from headrace.step import BLOCK_TOKENS, StepPlan, blocks_for

# Left beside the cache for a step, where the layers are chosen to fit.
_STEP_BYTES = 6e9


class Bench:
    def __init__(self, device: Gpu, sizes: Sizes) -> None:
        self._device, self._sizes = device, sizes
        self._backend = CudaBackend(device, sizes.dtype)
        self._decoder = models.decoder_of(sizes.model)
        self._attention = cast(Attention, self._decoder.layers[0].attention)

        memory = self._random(sizes.probe_bytes // sizes.dtype.itemsize)
        copy, square = torch.empty_like(memory), self._random(*[sizes.probe_side] * 2)
        read, copied = self._seconds(memory.sum), self._seconds(lambda: copy.copy_(memory))
        self._bandwidth = memory.nbytes * max(1 / read, 2 / copied)
        self._matrix_rate = 2 * len(square) ** 3 / self._seconds(lambda: square @ square.T)
        _show("Memory", self._bandwidth / 1e9, "GB/s")
        _show("Matrix products", self._matrix_rate / 1e12, "TFLOP/s")

    def attention(self) -> None:
        tokens, shape = self._sizes.attention_tokens, self._attention
        table = np.random.default_rng(0).permutation(blocks_for(tokens)).astype(np.int32)
        batch = Batch([0] * tokens, [Span(0, 0, tokens)], table[None, None], [])
        ops = CudaOps(
            AttentionMetadata(DeviceState(self._device, batch), batch), self._backend.kernels
        )
        cache = self._backend.kv_cache(
            CacheSpec(shape.kv_heads, shape.head_dim), Pool(0, len(table))
        )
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
        seconds, limit = self._run(self._model, 1, prompt, new)
        _show("One stream", new / seconds, f"tok/s, {limit / seconds:.0%} of the limit", "165")

    def batch(self) -> None:
        streams, (prompt, new) = self._sizes.streams, self._sizes.batch
        seconds, limit = self._run(self._model, streams, prompt, new)
        unit = f"% of the limit, {streams * new / seconds:.0f} tok/s"
        _show(f"{streams} streams, {prompt} in and {new} out", 100 * limit / seconds, unit, "80")

    def mixed(self) -> None:
        """Small steps, so that nearly each has prompts beside decodes and replays a graph."""
        streams, (prompt, new) = self._sizes.streams, self._sizes.batch
        seconds, limit = self._run(self._model, streams, prompt, new // 4 + 1, step_tokens=512)
        _show("The same in steps of 512 tokens", 100 * limit / seconds, "% of the limit")

    def quantized(self) -> None:
        prompt, new = self._sizes.stream
        for name, to in QUANTIZATIONS.items():
            seconds, _ = self._run(
                models.random_model(self._decoder, self._backend, to), 1, prompt, new
            )
            _show(f"One stream with {name} weights", new / seconds, "tok/s")
        streams, (prompt, new) = self._sizes.streams, self._sizes.batch
        backend = CudaBackend(self._device, self._sizes.dtype, int8_cache=True)
        seconds, _ = self._run(self._model, streams, prompt, new, backend=backend)
        _show(f"{streams} streams with an int8 cache", streams * new / seconds, "tok/s")

    def prompt(self) -> None:
        seconds, limit = self._run(self._model, 1, self._sizes.prompt, 1)
        unit = f"s, {limit / seconds:.0%} of the limit"
        _show(f"A prompt of {self._sizes.prompt} tokens", seconds, unit, "48")

    def million(self) -> None:
        tokens, model = self._sizes.million, self._model
        room = self._backend.device.cache_room().most - _STEP_BYTES * isinstance(
            self._device, CudaDevice
        )
        layers = min(len(model.decoder.layers), int(room // (tokens * self._token_bytes)))
        model = models.with_layers(model, layers)
        seconds, _ = self._run(model, 1, tokens, 1)
        whole = StepPlan(starts=[0], lengths=[tokens], samples=[True])
        rate = self._work(model, whole)[1] / seconds
        what = f"A prompt of {tokens} tokens on {layers} layers, in {seconds:.0f} s"
        _show(what, rate / 1e12, "TFLOP/s", "450")

    @cached_property
    def _model(self) -> TunedModel:
        return models.random_model(self._decoder, self._backend)

    @property
    def _token_bytes(self) -> int:
        """In one layer's cache."""
        return self._backend.block_bytes(self._decoder.shape.caches[0]) // BLOCK_TOKENS

    def _run(
        self,
        model: TunedModel,
        streams: int,
        prompt: int,
        new: int,
        step_tokens: int = 2**20,
        backend: CudaBackend | None = None,
    ) -> tuple[float, float]:
        """The seconds taken, and the fewest in which the GPU could have run the same steps."""
        input_processor, engine = parts = models.engine_for(
            model,
            backend or self._backend,
            max_model_len=prompt + new,
            kv_cache_tokens=streams * (prompt + new + BLOCK_TOKENS),
            max_num_seqs=streams,
            max_num_batched_tokens=min(step_tokens, self._sizes.step_tokens),
        )
        warm_up = models.random_prompts([min(prompt, 64)] * streams, input_processor.vocab_size)
        models.generate(parts, warm_up, SamplingParams(max_tokens=min(new, 8)))
        plans, runner = list[StepPlan](), engine.runner
        launch = runner.launch

        def recorded(plan: StepPlan, guides: Any) -> Pending:
            plans.append(plan)
            return launch(plan, guides)

        runner.launch = recorded  # type: ignore[method-assign]
        prompts = models.random_prompts([prompt] * streams, input_processor.vocab_size)
        start = time.perf_counter()
        models.generate(parts, prompts, SamplingParams(max_tokens=new))
        seconds = time.perf_counter() - start
        work = [self._work(model, plan) for plan in plans]
        limit = sum(max(size / self._bandwidth, flops / self._matrix_rate) for size, flops in work)
        return seconds, limit

    def _work(self, model: TunedModel, plan: StepPlan) -> tuple[float, float]:
        """The bytes and the FLOPs that a step cannot do without."""
        shape, layers = model.decoder.shape, len(model.decoder.layers)
        starts, lengths = np.array([plan.starts, plan.lengths], np.float64)
        outputs, head = sum(plan.samples), model.decoder.head.token_work
        # After the last attention, only the rows that sample go on.
        last = self._attention
        tail = last.heads * last.head_dim * last.width + model.decoder.layers[-1].mlp.token_work
        body = shape.token_work - tail
        weights = (body + (tail + head) * (outputs > 0)) * self._sizes.dtype.itemsize
        pairs = (lengths * (starts + (lengths + 1) / 2)).sum()
        products = body * lengths.sum() + (tail + head) * outputs
        products += sum(shape.key_work) * pairs
        return weights + layers * self._token_bytes * (starts + lengths).sum(), 2 * products

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._sizes.dtype, device=self._device.torch_device)

    def _seconds(self, work: Callable[[], Any]) -> float:
        """For one call, in the best of three rounds."""
        rounds, marker = [], self._random(1).float()
        work()
        for _ in range(3):
            self._device.download(marker)()
            start = time.perf_counter()
            for _ in range(self._sizes.repeats):
                work()
            self._device.download(marker)()
            rounds.append((time.perf_counter() - start) / self._sizes.repeats)
        return min(rounds)


def _show(what: str, figure: float, unit: str, target: str = "") -> None:
    show(f"{what}: {figure:.4g} {unit}" + f" (target {target})" * bool(target))
