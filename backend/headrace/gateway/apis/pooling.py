"""/v1/embeddings, and /v1/rerank and /score as vLLM has them."""

import asyncio
import base64
import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field
from pydantic_core import to_json

from headrace import request_limits
from headrace.errors import about
from headrace.gateway.bodies import OPENAI_HINTS, Body, Count, Json, parse
from headrace.gateway.errors import refusal
from headrace.gateway.job import Job
from headrace.gateway.pipeline import Ticket
from headrace.pooling_params import POOLING_FIELDS, PoolingParams
from headrace.triton_models.contracts.tensors import Arrays
from headrace_client import AsyncClient

_INPUTS = "a text, a list of token ids, or a list of either"
# Numbers that are written out at once. More would hold the event loop up.
_QUICK_NUMBERS = 2**14


class PoolingBody(Body):
    idle_values: ClassVar[Json] = {"add_special_tokens": True, "truncation_side": "right"}
    hints: ClassVar[tuple[str, ...]] = OPENAI_HINTS
    counts_itself = True

    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    priority: int | None = None
    timeout: float | None = Field(None, gt=0)


class EmbeddingsBody(PoolingBody):
    idle_values: ClassVar[Json] = PoolingBody.idle_values | {"embed_dtype": "float32"}

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class RerankBody(PoolingBody):
    # Cohere's and Jina's clients send these.
    hints = (*OPENAI_HINTS, "rank_fields", "max_chunks_per_doc")

    query: str
    documents: Any
    top_n: Count = 0
    return_documents: bool = True


class ScoreBody(PoolingBody):
    hints = (*OPENAI_HINTS, "encoding_format")

    queries: Any = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    documents: Any = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class PoolingApiJob(Job):
    task = "score"
    id_prefix: ClassVar[str]
    # The answer's list.
    listed_in: ClassVar[str] = "data"

    def __init__(self, body: PoolingBody, texts: Json, names: Json) -> None:
        fields = {name: getattr(body, name, None) for name in POOLING_FIELDS}
        inputs = texts | vars(PoolingParams(**fields)) | {"timeout": body.timeout}
        super().__init__(body.model, inputs, names | {name: name for name in fields})

    @abstractmethod
    def items(self, arrays: Arrays) -> Iterable[Json]: ...

    async def answers(self, client: AsyncClient, ticket: Ticket) -> AsyncGenerator[bytes, None]:
        with self._calling(ticket) as inputs:
            arrays = await client.pool(**inputs)
        is_quick = sum(each.size for each in arrays.values()) <= _QUICK_NUMBERS
        yield self._written(arrays) if is_quick else await asyncio.to_thread(self._written, arrays)

    def _written(self, arrays: Arrays) -> bytes:
        tokens = int(arrays["num_input_tokens"].sum())
        head: Json = {"id": f"{self.id_prefix}-{secrets.token_hex(16)}", "object": "list"}
        head |= {"created": int(time.time()), "model": self.model}
        head["usage"] = {"prompt_tokens": tokens, "total_tokens": tokens}
        # Item by item, since one call would keep the GIL for long.
        items = b",".join(map(to_json, self.items(arrays)))
        return b'%s,"%s":[%s]}' % (to_json(head)[:-1], self.listed_in.encode(), items)


class EmbeddingsJob(PoolingApiJob):
    task = "embed"
    id_prefix = "embd"

    def __init__(self, given: Json) -> None:
        body = parse(EmbeddingsBody, given)
        self._in_base64, inputs = body.encoding_format == "base64", body.input
        is_one = isinstance(inputs, str) or (isinstance(inputs, list) and _are(int, inputs))
        inputs = [inputs] if is_one and inputs != [] else inputs
        if not isinstance(inputs, list) or not inputs:
            raise refusal("input", body.input, _INPUTS)
        request_limits.INPUTS.check("input", len(inputs))
        name = "text_input" if _are(str, inputs) else "input_ids"
        if name == "input_ids":
            if not (_are(list, inputs) and all(ids and _are(int, ids) for ids in inputs)):
                raise refusal("input", body.input, _INPUTS)
            if (least := min(map(min, inputs))) < 0:  # it would pass for padding
                raise refusal("input", least, "made of token ids from 0 up")
            with about("input"):
                request_limits.check_padded(len(inputs), max(map(len, inputs)))
        super().__init__(body, {name: inputs}, {name: "input"})

    def items(self, arrays: Arrays) -> Iterable[Json]:
        for index, row in enumerate(arrays["embedding"]):
            numbers = base64.b64encode(row).decode() if self._in_base64 else row.tolist()
            yield {"object": "embedding", "index": index, "embedding": numbers}


class RerankJob(PoolingApiJob):
    id_prefix, listed_in = "rerank", "results"

    def __init__(self, given: Json) -> None:
        self._body = body = parse(RerankBody, given)
        self._texts = _texts("documents", body.documents)
        super().__init__(body, _pairs([body.query], self._texts), {"text_input": "documents"})

    def items(self, arrays: Arrays) -> Iterable[Json]:
        ranked = sorted(enumerate(arrays["score"][:, 0].tolist()), key=lambda each: -each[1])
        for index, score in ranked[: self._body.top_n or None]:
            shown = (
                {"document": {"text": self._texts[index]}} if self._body.return_documents else {}
            )
            yield {"index": index, **shown, "relevance_score": score}


class ScoreJob(PoolingApiJob):
    id_prefix = "score"

    def __init__(self, given: Json) -> None:
        body = parse(ScoreBody, given)
        first, second = (
            next(name for name in given if given[name] is each)
            for each in (body.queries, body.documents)
        )
        queries, documents = _texts(first, body.queries), _texts(second, body.documents)
        if len(queries) not in (1, len(documents)):
            raise refusal(first, body.queries, f"one text, or {len(documents)} as {second} has")
        super().__init__(body, _pairs(queries, documents), {"query": first, "text_input": second})

    def items(self, arrays: Arrays) -> Iterable[Json]:
        for index, score in enumerate(arrays["score"][:, 0].tolist()):
            yield {"index": index, "object": "score", "score": score}


def _are(kind: type, items: list[Any]) -> bool:
    return set(map(type, items)) <= {kind}


def _texts(name: str, given: Any) -> list[str]:
    items = given if isinstance(given, list) else [given]
    request_limits.INPUTS.check(name, len(items))
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in items]
    if not texts or not _are(str, texts):
        raise refusal(name, given, "a text, or a list of at least one")
    return texts


def _pairs(queries: list[str], documents: list[str]) -> Json:
    """A row of the batch is a whole pair."""
    queries = queries * (len(documents) // len(queries))
    size = sum(map(len, queries)) + sum(map(len, documents))
    request_limits.BODY.check("the batch, with a query for each document,", size, "send fewer")
    return {"query": queries, "text_input": documents}
