"""What each matrix of a model is multiplied with on some text. Only a layer is loaded at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from headrace.cache_spec import Pool
from headrace.models.blocks.block import Context
from headrace.models.decoder import Decoder, Layer, rotation_of
from headrace.ops.backend import Backend
from headrace.ops.batch import Batch, Span
from headrace.ops.interface import Activation, Ops, Packed, Routing, Rows
from headrace.step import Retention, blocks_for
from headrace.weights.loading import Inputs, WeightReader


def record_inputs(
    decoder: Decoder, reader: WeightReader, backend: Backend, texts: Sequence[Sequence[int]]
) -> Iterator[Inputs]:
    """For each part of the weight map in turn. The backend must keep float32 rows as they are."""
    token_ids = [token for text in texts for token in text]
    length = decoder.shape.lengths.most
    blocks = [blocks_for(len(text)) for text in texts]
    tables = (np.cumsum([0, *blocks[:-1]])[None, :, None] + np.arange(max(blocks))).astype(np.int32)

    def run(forward: Callable[[Ops], Rows], ids: list[int], window: int = 0) -> Tensor:
        spans = [Span(row, 0, len(text), (Retention(window),)) for row, text in enumerate(texts)]
        batch = Batch(ids, spans, tables, list(range(len(ids))))
        return backend.compile(forward, len(ids), len(ids))(batch).clone()

    def embed(ops: Ops) -> Rows:
        return decoder.embedding.forward(
            ops, None, Context(reader.packed_part(0), None, _none, _none)
        )

    def through(layer: Layer, own: Mapping[str, Packed], inputs: Inputs, ops: Ops) -> Rows:
        spec = layer.attention.cache
        cache = spec and backend.kv_cache(spec, Pool(0, sum(blocks)))
        context = Context(own, cache, partial(rotation_of, ops, length), lambda x: x)
        taps = cast(Ops, _Taps(ops, backend, own, inputs))
        residual, update = layer.forward(
            taps, ops.embed(backend.pack_matrix(rows), None), None, context
        )
        ops.add_gated(residual, update, None)
        return residual

    rows = run(embed, token_ids)
    yield {}
    for number, layer in enumerate(decoder.layers, 1):
        inputs: Inputs = {}
        window = layer.attention.cache.window if layer.attention.cache else 0
        rows = run(
            partial(through, layer, reader.packed_part(number), inputs), [*range(len(rows))], window
        )
        yield inputs


def _none(_: object) -> None:
    """An embedding neither rotates nor selects."""


class _Taps:
    """Passes each op on, and keeps what goes into a product under the matrix's name."""

    def __init__(
        self, ops: Ops, backend: Backend, weights: Mapping[str, Packed], inputs: Inputs
    ) -> None:
        self._ops, self._backend, self._inputs = ops, backend, inputs
        self._names = {id(packed): name for name, packed in weights.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Rows, matrix: Packed) -> Rows:
        seen = self._seen(x)
        self._inputs[self._names[id(matrix)]] = lambda _: seen[0]
        return self._ops.linear(x, matrix)

    gated_linear = Ops.gated_linear

    def mix_experts(
        self, x: Rows, logits: Rows, up: Packed, down: Packed, routing: Routing, kind: Activation
    ) -> Rows:
        seen, scores = self._seen(x), self._seen(logits)

        def routed(expert: int) -> Tensor:
            return seen[0][(scores[0].topk(routing.top_k).indices == expert).any(1)]

        def hidden(expert: int) -> Tensor:
            return self._hidden(routed(expert), up[expert], kind)

        self._inputs |= {self._names[id(up)]: routed, self._names[id(down)]: hidden}
        return self._ops.mix_experts(x, logits, up, down, routing, kind)

    def _seen(self, x: Rows) -> list[Tensor]:
        """It has the rows once the pass has run."""
        seen: list[Tensor] = []
        self._ops.exchange(x, lambda rows: seen.append(rows.clone()))
        return seen

    def _hidden(self, x: Tensor, up: Packed, kind: Activation) -> Tensor:
        # With a row of zeros, since a batch cannot be empty.
        rows = self._backend.pack_matrix(torch.cat([x, x.new_zeros(1, x.shape[1])]))
        ids, no_tables = list(range(len(x) + 1)), np.zeros((0, 1, 1), np.int32)
        forward = self._backend.compile(
            lambda ops: ops.gated_linear(ops.embed(rows, None), up, kind),
            len(ids),
            len(ids),
        )
        return forward(Batch(ids, [Span(0, 0, len(ids), ())], no_tables, ids[:-1])).clone()
