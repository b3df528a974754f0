"""What both routes do: one call to the ensemble, told as one answer or as a stream of chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import ClassVar

from headrace.gateway.bodies import GenerationBody, Json
from headrace.gateway.errors import from_triton, refusal
from headrace.gateway.output_formats import OutputFormat
from headrace.gateway.pipeline import Ticket
from headrace.triton_models.contracts.tensors import SAMPLING_INPUTS, TICKET
from headrace_client import AsyncClient, ClientError, Completion

# For a top_p of 0, which the ensemble takes as not given.
_ONLY_THE_LIKELIEST = 1e-9


class Job(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, guide: OutputFormat | None) -> None:
        self._body, self.streams = body, body.stream
        self.inputs: Json = _sampling_inputs(body) | (guide.inputs() if guide else {})
        # The request's name for each input that Triton's errors may name.
        self.field_names = {name: name for name in type(body).model_fields}
        self.field_names |= {spec.name: name for name, spec in SAMPLING_INPUTS.items()}
        if guide:
            self.field_names["guided_decoding_guide"] = guide.field
        self._prompt_tokens: dict[int, int] = {}
        self._completion_tokens = self._cached_tokens = 0

    @abstractmethod
    def choice(self, result: Completion) -> Json:
        """A whole sequence. Those of one prompt come in order."""

    @abstractmethod
    def deltas(self, piece: Completion) -> list[Json]:
        """The choices of the chunks that tell a sequence's next piece."""

    async def answers(
        self, client: AsyncClient, model: str, ticket: Ticket
    ) -> AsyncGenerator[Json, None]:
        """The chunks of a stream, or else the one answer."""
        body, options = self._body, self._body.stream_options
        head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        inputs: Json = self.inputs | {TICKET: ticket.name}
        ticket.is_open = True
        try:
            if not body.stream:
                results = await client.generate_all(**inputs)
                ticket.is_open = False
                choices = [self.choice(self._counted(result)) for result in results]
                yield head | {"choices": choices, "usage": self._usage()}
                return
            if options.include_usage:
                head["usage"] = None
            async with client.stream(**inputs) as stream:
                async for piece in stream:
                    for delta in self.deltas(self._counted(piece)):
                        usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
                        yield head | {"choices": [delta]} | usage
            ticket.is_open = False
        except ClientError as error:
            ticket.is_open = False
            raise from_triton(error, self.field_names) from None
        if options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _counted(self, piece: Completion) -> Completion:
        self._prompt_tokens[piece.batch_index] = piece.num_input_tokens
        self._completion_tokens += len(piece.token_ids)
        self._cached_tokens += piece.num_cached_tokens
        return piece

    def _usage(self) -> Json:
        prompt_tokens = sum(self._prompt_tokens.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def finish_reason(piece: Completion) -> str | None:
    return "length" if piece.finish_reason == "capacity" else piece.finish_reason


def _sampling_inputs(body: GenerationBody) -> Json:
    stop = [body.stop] if isinstance(body.stop, str) else [] if body.stop is None else body.stop
    if not isinstance(stop, list) or not all(isinstance(each, str) for each in stop):
        raise refusal("stop", body.stop, "text or a list of texts")
    return {spec.name: getattr(body, name) for name, spec in SAMPLING_INPUTS.items()} | {
        "logit_bias": body.logit_bias,
        "timeout": body.timeout,
        "stop_words": stop,
        "top_p": None if body.top_p is None else max(body.top_p, _ONLY_THE_LIKELIEST),
        "seed": None if body.seed is None else body.seed % 2**64,
        "exclude_input_in_output": True,
        "return_num_cached_tokens": True,
    }
