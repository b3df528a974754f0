from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from headrace.cache_spec import CacheSpec, Pool
from headrace.errors import InvalidOptionError
from headrace.ops.adapters import Adapted, AdapterSlots, Capacity, PackedAdapter, Site, Update
from headrace.ops.backend import Backend, Forward, Weight
from headrace.ops.batch import Batch, EagerBatch
from headrace.ops.cpu import adapters
from headrace.ops.cpu.arithmetic import Arithmetic
from headrace.ops.cpu.grouped import orders_of, pack_grouped
from headrace.ops.cpu.native import native
from headrace.ops.device import HostDevice
from headrace.ops.grouped import Grouped
from headrace.ops.interface import Activation, KvCache, Ops, Packed, Routing, Rows
from headrace.ops.quantized import Format, Quantized
from headrace.ops.sampling import Edits, TopLogprobs
from headrace.step import Columns


def instruction_sets() -> list[str]:
    """Those that this machine can run, fastest first."""
    return list(native.instruction_sets())


def _raw(matrix: Tensor) -> Any:
    return matrix.reshape(-1).view(torch.uint8).view(len(matrix), -1).numpy()


def _stored(weight: Tensor) -> tuple[Any, str, int]:
    return _raw(weight), str(weight.dtype).removeprefix("torch."), weight.shape[1]


def _floats(bias: Tensor | None) -> Any:
    return None if bias is None else bias.float().numpy()


class RecordingOps(Ops):
    """Appends each op to a native program. Its `Rows` are handles, with no values yet."""

    def __init__(self, program: Any) -> None:
        self._program = program
        self._exchanges: list[tuple[Callable[[Tensor], None], Any]] = []

    def embed(
        self,
        tokens: Packed,
        positions: Packed | None,
        scale: float = 1,
        first_id: int | None = None,
    ) -> Rows:
        return self._program.embed(tokens, positions, scale, first_id)

    def linear(self, x: Rows, matrix: Packed) -> Rows:
        return self._product(x, matrix, None)

    def gated_linear(self, x: Rows, matrix: Packed, kind: Activation) -> Rows:
        return self._product(x, matrix, native.Activation[kind])

    def _product(self, x: Rows, matrix: Packed, gate: Any) -> Rows:
        parts, site = matrix if isinstance(matrix, Adapted) else (matrix, None)
        return self._program.linear(x, parts if isinstance(parts, list) else [parts], gate, site)

    def add_norm(self, update: Rows | None, residual: Rows, norm: Packed) -> Rows:
        return self._program.add_norm(update, residual, norm)

    def activate(self, x: Rows, kind: Activation, gated: bool) -> Rows:
        return self._program.activate(x, native.Activation[kind], gated)

    def norm_heads(self, qkv: Rows, queries: Packed, keys: Packed, cache: KvCache) -> None:
        self._program.norm_heads(qkv, queries, keys, cache)

    def rotation(
        self, frequencies: Sequence[float], amplitude: float = 1.0, stretch: str | None = None
    ) -> Rows:
        column = Columns._fields.index(stretch) if stretch else None
        return self._program.rotation(frequencies, amplitude, column)

    def rotate_and_store(self, qkv: Rows, rotation: Rows | None, cache: KvCache) -> None:
        self._program.rotate_and_store(qkv, rotation, cache)

    def attention(self, qkv: Rows, rotation: Rows | None, cache: KvCache, scale: float) -> Rows:
        return self._program.attention(qkv, rotation, cache, scale)

    def mix_experts(
        self, x: Rows, logits: Rows, up: Packed, down: Packed, routing: Routing, kind: Activation
    ) -> Rows:
        return self._program.mix_experts(x, logits, up, down, *routing, native.Activation[kind])

    def add_gated(self, total: Rows, x: Rows, gate: Rows | None) -> None:
        self._program.add_gated(total, x, gate)

    def select_outputs(self, x: Rows) -> Rows:
        return self._program.select_outputs(x)

    def exchange(self, x: Rows, change: Callable[[Tensor], None]) -> None:
        self._program.pause(x, len(self._exchanges))
        self._exchanges.append((change, self._program.array(x)))

    def on_pause(self, number: int, rows: int) -> None:
        change, array = self._exchanges[number]
        change(torch.from_numpy(array[:rows]))


class CpuBackend(Backend):
    """It uses numpy, since torch would wake threads that compete with the kernels'."""

    device = HostDevice()

    def __init__(
        self,
        threads: int,
        instruction_set: str = "auto",
        dtype: str = "float32",
        kv_cache_dtype: str = "auto",
    ) -> None:
        """With a `dtype` of auto, the checkpoint is taken to be a 16-bit one."""
        available = instruction_sets()
        if instruction_set == "auto":
            instruction_set = available[0]
        if instruction_set not in available:
            raise InvalidOptionError(
                f"cpu_isa is {instruction_set!r}, which this processor lacks;"
                f" use one of auto, {', '.join(available)}"
            )
        self._processor = native.Processor(instruction_set, threads)
        self.threads, self.instruction_set = threads, instruction_set
        has_bfloat16 = self._processor.has_format("bfloat16_pairs")
        self.arithmetic = Arithmetic.chosen(instruction_set, dtype, kv_cache_dtype, has_bfloat16)
        self.description = (
            f"{threads} {instruction_set} thread{'s' * (threads > 1)}, {self.arithmetic}"
        )

    def progress(self) -> int:
        return int(self._processor.ops_begun())

    def time_tasks(self, work: Callable[[], object]) -> list[list[float]]:
        """Runs `work` with all kernels on this thread. Gives the seconds of each op's tasks."""
        return list(self._processor.time_tasks(work))

    def pack_matrix(self, weight: Weight, bias: Tensor | None = None) -> Packed:
        if isinstance(weight, Grouped):
            return self._pack_grouped([weight], bias)[0]
        if isinstance(weight, Tensor):
            kind = self.arithmetic.format_of(weight.dtype)
            return self._processor.pack(_raw(weight), kind, weight.shape[1], None, _floats(bias))
        kind, scales = weight.format.name, _raw(weight.scales)
        return self._processor.pack(_raw(weight.codes), kind, weight.inputs, scales, _floats(bias))

    def pack_parts(self, parts: Sequence[Tensor | Grouped], bias: Tensor | None) -> Packed:
        sizes = [len(part) if isinstance(part, Tensor) else part.outputs for part in parts]
        biases = [None] * len(parts) if bias is None else bias.split(sizes)
        return [
            self.pack_exactly(part, own)
            if isinstance(part, Tensor)
            else self.pack_matrix(part, own)
            for part, own in zip(parts, biases, strict=True)
        ]

    def pack_experts(self, weights: Iterable[Weight]) -> Packed:
        first = next(rest := iter(weights))
        every: Any = chain([first], rest)
        if isinstance(first, Grouped):
            return self._pack_grouped(list(every), None)
        return super().pack_experts(every)

    def _pack_grouped(self, weights: Sequence[Grouped], bias: Tensor | None) -> list[Packed]:
        kind = self.arithmetic.format_of_codes(weights[0].scheme.codes)
        return [
            pack_grouped(self._processor, kind, weight, order, _floats(bias))
            for weight, order in zip(weights, orders_of(weights), strict=True)
        ]

    def adapter_slots(self, sites: Sequence[Site], capacity: Capacity) -> AdapterSlots:
        halves = not self.arithmetic.is_exact
        return adapters.CpuSlots(self._processor, sites, capacity.slots, halves)

    def pack_adapter(self, sites: Sequence[Site], updates: Sequence[Update]) -> PackedAdapter:
        return adapters.packed(sites, updates, halves=not self.arithmetic.is_exact)

    def pack_exactly(self, weight: Tensor, bias: Tensor | None = None) -> Packed:
        return self._processor.pack(*_stored(weight), None, _floats(bias))

    def quantize(self, weight: Tensor, to: Format) -> Quantized:
        codes_shape, scales_shape = to.shapes(*weight.shape)
        codes = torch.empty(codes_shape, dtype=to.dtype)
        scales = torch.empty(scales_shape, dtype=torch.bfloat16)
        self._processor.quantize(*_stored(weight), to.name, _raw(codes), _raw(scales))
        return Quantized(to, codes, scales, weight.shape[1])

    def pack_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Packed:
        return native.Norm(weight.tolist(), [] if bias is None else bias.tolist(), eps, centered)

    def block_bytes(self, spec: CacheSpec) -> int:
        return int(self._processor.block_bytes(self.arithmetic.cache, spec.heads, spec.head_dim))

    def kv_cache(self, spec: CacheSpec, pool: Pool) -> KvCache:
        return self._processor.kv_cache(self.arithmetic.cache, *pool, spec.heads, spec.head_dim)

    def compile(self, forward: Callable[[Ops], Rows], max_tokens: int, max_outputs: int) -> Forward:
        program = native.Program(self._processor, max_tokens, max_outputs)
        ops = RecordingOps(program)
        result = program.array(forward(ops))

        def replay(batch: Batch) -> Tensor:
            program.run(
                batch.token_ids, [*batch.spans], batch.block_tables, batch.outputs, ops.on_pause
            )
            return torch.from_numpy(result[: len(batch.outputs)])

        return replay

    def eager(self) -> Callable[[Batch], EagerBatch]:
        def prepared(batch: Batch) -> EagerBatch:
            positions = torch.cat([torch.arange(s.start, s.start + s.length) for s in batch.spans])
            ids, outputs = torch.tensor(batch.token_ids), torch.tensor(batch.outputs).long()
            return EagerBatch(ids, positions, outputs, partial(self._attend, batch))

        return prepared

    def _attend(self, batch: Batch, qkv: Tensor, cache: KvCache, scale: float) -> Tensor:
        program = native.Program(self._processor, len(qkv), 1)
        rows = program.buffer(qkv.shape[1])
        program.array(rows)[:] = qkv.numpy()
        program.rotate_and_store(rows, None, cache)
        attended = program.array(program.attention(rows, None, cache, scale))
        program.run(batch.token_ids, [*batch.spans], batch.block_tables, [], None)
        return torch.from_numpy(attended.copy())

    def sample(self, logits: Tensor, draws: npt.ArrayLike) -> Tensor:
        rows = np.asarray(draws, np.float64).tolist()
        rows = [(temperature, int(top_k), *rest) for temperature, top_k, *rest in rows]
        token_ids = self._processor.sample(logits.numpy(), rows)
        return torch.from_numpy(np.array(token_ids, np.int64))  # far quicker than torch.tensor

    def log_softmax(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        result = torch.empty(len(rows), logits.shape[1], dtype=torch.float32)
        self._processor.log_softmax(logits.numpy(), rows, result.numpy())
        return result

    def edit(self, logits: Tensor, edits: Edits) -> None:
        rows, vocab_size = logits.numpy(), logits.shape[1]
        with np.errstate(all="ignore"):  # the sampler reports a row that is no longer finite
            edits.apply_entries(rows, lambda array: array, np.where)
        if edits.masks:
            self._processor.allow_only(rows, [*edits.masks], edits.packed_masks(vocab_size))

    def rank(
        self, logprobs: Tensor, token_ids: Tensor, counts: Sequence[int]
    ) -> Callable[[], list[TopLogprobs]]:
        ranked = []
        for tensor, token_id, count in zip(logprobs, token_ids.tolist(), counts, strict=True):
            row = tensor.numpy()
            top = tensor.topk(min(count, len(row))).indices.tolist() if count else []
            rank = int((row > row[token_id]).sum()) + 1
            ranked.append(TopLogprobs(float(row[token_id]), rank, top, row[top].tolist()))
        return lambda: ranked
