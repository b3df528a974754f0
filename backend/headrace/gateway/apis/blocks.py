"""What Responses and Messages share: an answer is blocks, each opened, filled and closed."""

import base64
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from headrace.gateway.bodies import Json, SamplingBody
from headrace.gateway.conversation import Chat
from headrace.gateway.job import GenerationJob
from headrace.text.answer import AnswerPiece
from headrace.text.calls.parser import Kind
from headrace_client import Completion

_PACKED = "headrace:"


@dataclass
class ContentBlock:
    index: int
    kind: Kind
    # Of a call.
    name: str
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlocksJob(GenerationJob):
    """An answer that is not streamed is what the same events leave in `answer`."""

    answer: Json

    def __init__(self, body: SamplingBody, chat: Chat) -> None:
        super().__init__(body, chat.guide, chat.inputs())
        self._chat, self._has_begun = chat, False
        self._block: ContentBlock | None = None

    @abstractmethod
    def began(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: ContentBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: ContentBlock, is_whole: bool) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self, finish_reason: str, last: AnswerPiece) -> Iterator[Json]: ...

    def whole(self, results: list[Completion]) -> Json:
        for _ in self.events(results[0]):
            pass
        return self.answer

    def events(self, piece: Completion) -> Iterator[Json]:
        self.usage.count(piece)
        self.usage.count_answer(piece, answer := self._chat.read(piece))
        if not self._has_begun:
            self._has_begun = True
            yield from self.began()
        for part in answer.parts:
            if not self._block or self._block.kind != part.kind or part.name is not None:
                yield from self._next_block(part.kind, part.name or "")
            if self._block and part.text:
                self._block.texts.append(part.text)
                yield from self.grew(self._block, part.text)
        if not piece.finish_reason:
            return
        if not self._block:  # clients look for a text, even an empty one
            yield from self._next_block("content", "")
        if block := self._block:
            has_stopped = piece.finish_reason == "stop"
            yield from self.closed(block, answer.are_calls_whole if block.name else has_stopped)
        yield from self.ended(piece.finish_reason, answer)

    def _next_block(self, kind: Kind, name: str) -> Iterator[Json]:
        if last := self._block:
            yield from self.closed(last, True)
        self._block = ContentBlock(last.index + 1 if last else 0, kind, name)
        yield from self.opened(self._block)


def packed(thought: str) -> str:
    """For the field that a client sends back unread. It is not secret."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def unpacked(given: str) -> str:
    """Empty for another server's."""
    with suppress(ValueError):
        if given.startswith(_PACKED):
            return base64.b64decode(given.removeprefix(_PACKED)).decode()
    return ""
