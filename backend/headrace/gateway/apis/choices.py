"""What completions and chat completions share: an answer, or each chunk, is a list of choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from headrace.gateway.bodies import GenerationBody, Json
from headrace.gateway.job import GenerationJob
from headrace.gateway.output_formats import OutputFormat
from headrace_client import Completion


class ChoicesJob(GenerationJob):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, body: GenerationBody, guide: OutputFormat | None, inputs: Json) -> None:
        super().__init__(body, guide, inputs)
        self._options = body.stream_options
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(16)}", int(time.time())

    @abstractmethod
    def choice(self, result: Completion) -> Json:
        """A whole sequence. Those of one prompt come in order."""

    @abstractmethod
    def deltas(self, piece: Completion) -> list[Json]:
        """The choices of the chunks that tell a sequence's next piece."""

    def whole(self, results: list[Completion]) -> Json:
        for result in results:
            self.usage.count(result)
        choices = [self.choice(result) for result in results]
        return self._object(self.whole_object, choices) | {"usage": self.usage_so_far()}

    def events(self, piece: Completion) -> Iterator[Json]:
        self.usage.count(piece)
        for delta in self.deltas(piece):
            chunk = self._object(self.chunk_object, [delta])
            if self._options.continuous_usage_stats:
                chunk["usage"] = self.usage_so_far()
            elif self._options.include_usage:
                chunk["usage"] = None
            yield chunk

    def last_events(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._object(self.chunk_object, []) | {"usage": self.usage_so_far()}

    def usage_so_far(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }

    def _object(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self.model}
        return head | {"choices": choices}


def finish_reason(piece: Completion) -> str | None:
    return "length" if piece.finish_reason == "capacity" else piece.finish_reason
