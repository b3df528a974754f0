"""llama.cpp, built for this processor, batching in flight through `llama_decode`."""

import ctypes
import json
import platform
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from benchmarks.peers.gguf_writing import write_halves
from benchmarks.peers.worker import Job, built

_TYPES = {"int8": llama.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": llama.LLAMA_FTYPE_MOSTLY_Q4_0}
_STEP_TOKENS = 512


@dataclass
class _Slot:
    unread: list[int]
    position: int
    wanted: int


class Peer:
    def __init__(
        self, folder: Path, cache: Path, weights: str, threads: int, flash: bool, unified: bool
    ) -> None:
        llama.llama_backend_init()
        has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text() and platform.machine() == "x86_64"
        if has_avx2 and b"AVX2 = 1" not in llama.llama_print_system_info():
            raise RuntimeError("this llama.cpp was not built for this processor")
        is_file = weights.endswith(".gguf")
        file = (
            Path(weights)
            if is_file
            else built(cache / "16-bit.gguf", partial(write_halves, folder))
        )
        if weights in _TYPES:
            file = built(cache / f"{weights}.gguf", partial(_quantize, file, _TYPES[weights]))
        self._model = llama.llama_model_load_from_file(
            bytes(file), llama.llama_model_default_params()
        )
        self.weight_bytes = llama.llama_model_size(self._model)
        config = json.loads((folder / "config.json").read_text())
        self._vocab_size = config.get("text_config", config)["vocab_size"]
        self._threads, self._flash, self._unified = threads, flash, unified
        self._batch = llama.llama_batch_init(_STEP_TOKENS, 0, 1)
        self._contexts: dict[tuple[int, int], Any] = {}

    def prepare(self, jobs: list[Job], concurrency: int) -> None:
        self._prepared = self._context(concurrency, max(len(ids) + count for ids, count in jobs))

    def run(self, jobs: list[Job], concurrency: int) -> tuple[int, float]:
        """The tokens made, and when the first was."""
        context, first_at = self._prepared, 0.0
        waiting, slots, made = jobs[::-1], dict[int, _Slot](), 0
        while waiting or slots:
            for free in sorted(set(range(concurrency)) - set(slots))[: len(waiting)]:
                token_ids, wanted = waiting.pop()
                slots[free] = _Slot(list(token_ids), 0, wanted)
            for number, row in self._step(context, slots).items():
                slot, made = slots[number], made + 1
                slot.unread, slot.wanted = [int(self._row(context, row).argmax())], slot.wanted - 1
                first_at = first_at or time.perf_counter()
                if not slot.wanted:
                    llama.llama_memory_seq_rm(llama.llama_get_memory(context), number, -1, -1)
                    del slots[number]
        return made, first_at

    def logits(self, token_ids: list[int]) -> Any:
        context, slot, rows = self._context(1, len(token_ids)), _Slot(token_ids, 0, 0), []
        while slot.unread:
            self._step(context, {0: slot}, every_row=True)
            rows += [self._row(context, row).copy() for row in range(self._batch.n_tokens)]
        return np.stack(rows)

    def _step(
        self, context: Any, slots: dict[int, _Slot], every_row: bool = False
    ) -> dict[int, int]:
        """Gives the batch row of each slot that has read all its tokens."""
        batch, count, due = self._batch, 0, {}
        # Streams first, and in order of their numbers, which lets llama.cpp keep them together.
        for number, slot in sorted(slots.items(), key=lambda s: (len(s[1].unread) > 1, s[0])):
            taken = slot.unread[: _STEP_TOKENS - count]
            slot.unread = slot.unread[len(taken) :]
            for token in taken:
                batch.token[count], batch.pos[count] = token, slot.position
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, number
                batch.logits[count] = every_row
                count, slot.position = count + 1, slot.position + 1
            if not slot.unread:
                batch.logits[count - 1], due[number] = True, count - 1
        batch.n_tokens = count
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        return due

    def _row(self, context: Any, row: int) -> Any:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, row), (self._vocab_size,))

    def _context(self, sequences: int, length: int) -> Any:
        key = sequences, -(-length // 256) * 256
        if key not in self._contexts:
            settings = llama.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = key[0] * key[1], sequences
            settings.n_batch = settings.n_ubatch = _STEP_TOKENS
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.kv_unified = self._unified
            settings.flash_attn_type = int(self._flash)
            self._contexts[key] = llama.llama_init_from_model(self._model, settings)
        llama.llama_memory_clear(llama.llama_get_memory(self._contexts[key]), False)
        return self._contexts[key]


def _quantize(source: Path, kind: int, file: Path) -> None:
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = kind
    if llama.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantize {source}")
