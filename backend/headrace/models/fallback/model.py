"""Runs transformers' modules on one flat batch, with our attention and KV cache."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from headrace.cache_spec import Pool
from headrace.errors import ModelError, brief, first_line
from headrace.models.configuration import load_config, runs_own_code
from headrace.models.fallback.hooks import IMPLEMENTATION, AttentionCall, attending
from headrace.models.shape import ModelShape
from headrace.ops.backend import Backend, Forward
from headrace.ops.batch import Batch, Span
from headrace.step import Retention
from headrace.store.manifest import WEIGHTS_INDEX
from headrace.weights.checkpoint import report_tensors
from headrace.weights.files import WeightFiles

_CHECK_TOKENS = 12


@dataclass(frozen=True)
class FallbackModel:
    modules: Any
    shape: ModelShape

    def compile(
        self, backend: Backend, pools: Sequence[Pool], max_tokens: int, max_outputs: int
    ) -> Forward:
        caches = list(map(backend.kv_cache, self.shape.caches, pools))
        selects_rows = "logits_to_keep" in inspect.signature(self.modules.forward).parameters
        prepare = backend.eager()

        def forward(batch: Batch) -> Tensor:
            inputs, remaining = prepare(batch), iter(caches)

            def attend(call: AttentionCall) -> Tensor:
                qkv = torch.cat([call.queries, call.keys, call.values], 1).flatten(1)
                attended = inputs.attend(qkv.to(backend.dtype), next(remaining), call.scale)
                return attended.view(call.queries.shape).to(call.values.dtype)

            ids, outputs = inputs.token_ids[None], inputs.outputs
            with torch.no_grad(), _threads(backend.threads), attending(attend):
                logits: Tensor = self.modules(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    position_ids=inputs.positions[None],
                    use_cache=False,
                    **({"logits_to_keep": outputs} if selects_rows else {}),
                ).logits[0]
            return (logits if selects_rows else logits[outputs]).float().contiguous()

        return forward


def load_fallback(
    folder: Path,
    trust_remote_code: bool,
    shape: ModelShape,
    files: Sequence[Path],
    backend: Backend,
) -> FallbackModel:
    WeightFiles(files)  # names a broken file, which transformers does not
    transformers.logging.disable_progress_bar()
    # Of a whole file and an index side by side, transformers would take the other one.
    index = folder / WEIGHTS_INDEX
    trust_remote_code = runs_own_code(folder, trust_remote_code)
    config = load_config(folder, trust_remote_code)
    if index.is_file():
        config.transformers_weights = index.name
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=backend.dtype,
            trust_remote_code=trust_remote_code,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:
        raise ModelError(f"cannot load the weights in {folder}: {first_line(error)}") from error
    modules, report = loaded
    for name, stored, wanted in report["mismatched_keys"]:
        raise ModelError(
            f"the tensor {name} has shape {list(stored)}, but config.json calls for {list(wanted)}"
        )
    report_tensors(report["missing_keys"], report["unexpected_keys"])
    # A weight left mapped lies wherever its file has it, and alignment changes a product's bits.
    for weight in modules.parameters():
        weight.data = weight.data.to(backend.device.torch_device, copy=True)
    model = FallbackModel(modules.to(backend.device.torch_device).eval(), shape)
    _switch_attention(model, shape, backend)
    return model


def _switch_attention(model: FallbackModel, shape: ModelShape, backend: Backend) -> None:
    """Puts our attention in, and checks that chunks of two texts still give transformers' logits.

    That catches what no survey can, such as tokens that reach each other outside attention.
    """
    count, cut = _CHECK_TOKENS, _CHECK_TOKENS // 3
    ids = torch.randint(shape.vocab_size, (2, count), generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), _threads(backend.threads):
        expected = model.modules(
            input_ids=ids.to(backend.device.torch_device), use_cache=False
        ).logits[:, -1]
    model.modules.set_attn_implementation(IMPLEMENTATION)

    layers = range(len(shape.caches))
    forward = model.compile(backend, [Pool(layer, 2) for layer in layers], 2 * count, 2)
    tables = np.tile(np.array([[0], [1]], np.int32), (len(layers), 1, 1))
    keeps = tuple(Retention(each.window) for each in shape.caches)
    for start, end in ((0, cut), (cut, count)):
        spans = [Span(row, start, end - start, keeps) for row in (0, 1)]
        last = [end - start - 1, 2 * (end - start) - 1]
        logits = forward(Batch(ids[:, start:end].flatten().tolist(), spans, tables, last))
    gaps = (logits.log_softmax(-1) - expected.float().log_softmax(-1)).abs()
    # Sixteen bits round single logits far apart, so there the typical gap is what counts.
    exact = backend.dtype == torch.float32
    if not (gaps.max() < 0.02 if exact else gaps.mean() < 0.25 * expected.float().std()):
        raise ModelError(
            f"the model ({brief(model.modules.config.model_type)}) gives other logits over paged"
            " attention than in transformers, so Headrace cannot run it right"
        )


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """torch's own count ignores a container's quota."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
