"""/v1/messages and /v1/messages/count_tokens, of Anthropic's API."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from headrace.gateway.apis.blocks import BlocksJob, ContentBlock, packed
from headrace.gateway.apis.messages_request import CountBody, MessagesBody, chat_of
from headrace.gateway.apis.tokenization import QueryJob
from headrace.gateway.bodies import Json
from headrace.text.answer import AnswerPiece
from headrace_client import Completion

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "capacity": "model_context_window_exceeded",
}
# By kind of block, the type of its deltas and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class CountJob(QueryJob):
    def __init__(self, body: CountBody) -> None:
        chat = chat_of(body)
        super().__init__(body.model, "count", chat.prompt_inputs(), chat.hints)

    def whole(self, results: list[Completion]) -> Json:
        return {"input_tokens": super().whole(results)["count"]}


class MessagesJob(BlocksJob):
    def __init__(self, body: MessagesBody) -> None:
        super().__init__(body.model_copy(update={"stop": body.stop_sequences}), chat_of(body))
        if body.thinking and body.thinking.budget_tokens is not None:
            self.inputs["thinking_token_budget"] = body.thinking.budget_tokens
        self.field_names["stop_words"] = "stop_sequences"
        self._hides_thoughts = bool(body.thinking and body.thinking.display == "omitted")
        self._content: list[Json] = []

    def began(self) -> Iterator[Json]:
        self.answer = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        yield {"type": "message_start", "message": self.answer}

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        empty: Json = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            call_id = f"toolu_{secrets.token_hex(12)}"
            empty = {"type": "tool_use", "id": call_id, "name": block.name, "input": {}}
        self._content.append(empty)
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if block.kind != "reasoning" or not self._hides_thoughts:
            yield _delta(block, *_DELTAS[block.kind], text)

    def closed(self, block: ContentBlock, is_whole: bool) -> Iterator[Json]:
        filled: Json = {"text": block.text}
        if block.kind == "reasoning":
            hidden, shown = (block.text, "") if self._hides_thoughts else ("", block.text)
            filled = {"thinking": shown, "signature": packed(hidden)}
            yield _delta(block, "signature_delta", "signature", filled["signature"])
        elif block.kind == "call":
            filled = {"input": _input(block.text)}
        self._content[-1] = self._content[-1] | filled
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, finish_reason: str, last: AnswerPiece) -> Iterator[Json]:
        ending: Json = {"stop_reason": _STOP_REASONS[finish_reason], "stop_sequence": None}
        if finish_reason == "stop" and last.are_calls_whole:
            ending["stop_reason"] = "tool_use"
        elif last.stop_string is not None:
            ending = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        self.answer = self.answer | ending | {"content": self._content, "usage": self._usage()}
        yield {"type": "message_delta", "delta": ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            # Here those from the cache count apart.
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _delta(block: ContentBlock, kind: str, field: str, text: str) -> Json:
    delta = {"type": kind, field: text}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the values that are whole."""
    with suppress(ValueError):
        parsed: Json = from_json(arguments, allow_partial=True)
        json.dumps(parsed, allow_nan=False)  # such as 1e999
        return parsed
    return {}
