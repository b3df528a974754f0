"""A GGUF file's tensors, and which of them each declared weight is."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from headrace.ops.grouped import Array, Grouped, GroupedRows
from headrace.store.gguf.config import interleaved_head_dim
from headrace.store.gguf.header import TYPES, TensorInfo, read_model
from headrace.weights.formats.ggml import DECODERS
from headrace.weights.formats.method import Method, Module
from headrace.weights.spec import ExpertMatrices, Matrix, Norm, Weight, Weights

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# By our names for them.
_MODULES = {
    "embedding": "token_embd",
    "position_embedding": "position_embd",
    "head": "output",
    "final_norm": "output_norm",
    "attention_norm": "attn_norm",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_out": "attn_output",
    "attention_out_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp_out_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "shared_gate": "ffn_gate_inp_shexp",
}
# The ways in which these may be stored: in sections, or as one tensor.
_SECTIONS = {
    "qkv": (("attn_q", "attn_k", "attn_v"), ("attn_qkv",)),
    "mlp_in": (("ffn_gate{}", "ffn_up{}"), ("ffn_up{}",)),
    "mlp_out": (("ffn_down{}",),),
    "experts_in": (("ffn_gate{}", "ffn_up{}"), ("ffn_gate_up{}",)),
    "experts_out": (("ffn_down{}",),),
}


class GgufFiles(Method):
    """It is its own method of quantization. Each expert counts as a tensor by itself."""

    # The configuration has these.
    unused = r"^rope_(freqs|factors_long|factors_short)\.weight$"

    def __init__(self, files: Sequence[Path]) -> None:
        metadata, entries = read_model(files)
        self._head_dim = interleaved_head_dim(metadata)
        self._entries: dict[str, TensorInfo] = {}
        for name, entry in entries.items():
            if len(entry.shape) == 3:
                module, one = name.removesuffix(".weight"), entry._replace(shape=entry.shape[1:])
                for expert in range(entry.shape[0]):
                    start = entry.start + expert * one.size
                    self._entries[f"{module}.{expert}.weight"] = one._replace(start=start)
            elif "ffn_gate_inp_shexp" in name:
                self._entries[name] = entry._replace(shape=(1, entry.shape[-1]))
            else:
                self._entries[name] = entry
        self.homes = {name: entry.file for name, entry in self._entries.items()}

    def tensor(self, name: str) -> Tensor:
        """A quantized one comes as its bytes."""
        entry = self._entries[name]
        raw = entry.mapped()
        if (rows := self._rows(name)) is not None:
            raw = raw.reshape(len(rows), -1)[rows]
        stored = torch.from_numpy(raw)
        return (
            stored.view(_FLOATS[entry.type]).view(entry.shape) if entry.type in _FLOATS else stored
        )

    def kinds(self, module: Module) -> list[str]:
        entry = self._entries.get(f"{module.name}.weight")
        return ["weight"] if entry and entry.type not in _FLOATS else []

    def read(self, module: Module) -> Grouped:
        _, _, outputs, inputs = module
        entry = self._entries[name := f"{module.name}.weight"]
        if entry.shape != (outputs, inputs):
            problem = f"has shape {list(entry.shape)}, but its metadata calls for"
            module.refuse("weight", f"{problem} {[outputs, inputs]}")
        (scheme, decode), (block, _) = DECODERS[entry.type], TYPES[entry.type]

        def read(rows: Array) -> GroupedRows:
            decoded = decode(entry.mapped().reshape(outputs, inputs // block, -1)[rows])
            if not all(np.isfinite(each).all() for each in decoded[1:3] if each is not None):
                module.refuse("weight", "has a scale that is not finite")
            return decoded

        weight = Grouped(scheme, outputs, np.arange(inputs) // block, read, range(inputs))
        return weight if (rows := self._rows(name)) is None else weight.with_rows(rows)

    def declared(self, number: int, part: Weights) -> Weights:
        """A part of a weight map, under this file's names."""
        prefix, suffix = f"blk.{number - 1}." if number else "", "_shexp" * ("router" in part)
        return {name: self._declared(prefix, name, suffix, each) for name, each in part.items()}

    def _declared(self, prefix: str, name: str, suffix: str, weight: Weight) -> Weight:
        if isinstance(weight, Norm):  # its offset is in the stored weight already
            return replace(weight, module=prefix + _MODULES[name], offset=0.0)
        if isinstance(weight, ExpertMatrices):
            each = self._matrix(prefix, name, "_exps.{}", weight.each)
            return replace(
                weight, each=each, stacked=next(iter(each.modules)).format(0) + ".weight"
            )
        assert isinstance(weight, Matrix)  # no family that is read from GGUF has a vector
        return self._matrix(prefix, name, suffix, weight)

    def _matrix(self, prefix: str, name: str, suffix: str, matrix: Matrix) -> Matrix:
        ways = [
            [prefix + module.format(suffix) for module in way]
            for way in _SECTIONS.get(name) or [[_MODULES[name]]]
            if len(way) in (1, len(matrix.output_cuts))
        ]
        modules = next((w for w in ways if f"{w[0].format(0)}.weight" in self.homes), ways[0])
        sizes = [cut.size for cut in matrix.output_cuts] if modules[1:] else [matrix.outputs]
        named = dict(zip(modules, sizes, strict=True))
        return replace(matrix, modules=named, transposed=False, interleaved=0)

    def _rows(self, name: str) -> Array | None:
        """Some families' heads are stored to rotate neighbours, where we rotate halves."""
        count = self._entries[name].shape[0]
        if not (self._head_dim and re.search(r"\.attn_[qk]\.", name)) or count % self._head_dim:
            return None
        return np.arange(count).reshape(-1, self._head_dim // 2, 2).transpose(0, 2, 1).ravel()
