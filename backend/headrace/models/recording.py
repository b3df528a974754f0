"""What each matrix of a model is multiplied with on some text. Only a layer is loaded at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from headrace.cache_spec import Pool
from headrace.models.blocks.block import Block, Context
from headrace.models.decoder import Decoder, rotation_of
from headrace.ops.backend import Backend
from headrace.ops.batch import Batch, Span
from headrace.ops.interface import Activation, KvCache, Ops, Packed, Routing, Rows
from headrace.ops.routing import route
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

    # A recurrent state stays in one block.
    states = np.broadcast_to(np.arange(len(texts), dtype=np.int32)[None, :, None], tables.shape)
    tables, row_ids = np.concatenate([tables, states]), list(range(len(token_ids)))

    def run(forward: Callable[[Ops], Rows], ids: list[int], window: int = 0) -> Tensor:
        keeps = (Retention(window),) * len(tables)
        spans = [Span(row, 0, len(text), keeps) for row, text in enumerate(texts)]
        return backend.compile(forward, len(ids), len(ids))(
            Batch(ids, spans, tables, row_ids)
        ).clone()

    def embed(block: Block | None, ops: Ops) -> Rows:
        context = Context(outer, None, _none, _none)
        embedded = decoder.embedding.forward(ops, None, context)
        return block.forward(ops, embedded, context) if block else embedded

    def through(index: int, own: Mapping[str, Packed], inputs: Inputs, ops: Ops) -> Rows:
        def fed(table: Packed) -> Rows:
            x = ops.embed(table, None)
            return x if decoder.writer_of(index) == index else ops.select_outputs(x)

        def layer_input() -> Rows:
            assert decoder.layer_inputs
            return decoder.layer_inputs.of_layer(ops, fed(layer_inputs), index)

        held, rotation = caches[decoder.writer_of(index)], partial(rotation_of, ops, length)
        context = Context(own, held, rotation, lambda x: x, layer_input=layer_input)
        taps, residual = cast(Ops, _Taps(ops, backend, own, inputs)), fed(backend.pack_matrix(rows))
        residual, update = decoder.layers[index].forward(taps, residual, None, context)
        if update is not None:
            ops.add_gated(residual, update, None)
        return residual

    outer = reader.packed_part(0)
    rows, block = run(partial(embed, None), token_ids), decoder.layer_inputs
    layer_inputs = block and backend.pack_matrix(run(partial(embed, block), token_ids))
    outer.clear()
    yield {}
    caches: dict[int, KvCache] = {}
    for index in range(len(decoder.layers)):
        read = set(map(decoder.writer_of, range(index, len(decoder.layers))))
        caches = {writer: each for writer, each in caches.items() if writer in read}
        spec = decoder.layers[decoder.writer_of(index)].attention.cache
        assert spec
        if decoder.writer_of(index) == index:
            pool = Pool(1, len(texts)) if spec.kind == "recurrent" else Pool(0, sum(blocks))
            caches[index] = backend.kv_cache(spec, pool)
        inputs: Inputs = {}
        rows = run(
            partial(through, index, reader.packed_part(index + 1), inputs), row_ids, spec.window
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

        @cache
        def chosen() -> Tensor:
            biases = routing.biases and torch.tensor(routing.biases)
            return route(scores[0], routing._replace(biases=biases, scales=None))[1]

        def routed(expert: int) -> Tensor:
            return seen[0][(chosen() == expert).any(1)]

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
