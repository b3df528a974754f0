"""/v1/responses, of OpenAI's API."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from headrace.gateway.apis.blocks import BlocksJob, ContentBlock, packed
from headrace.gateway.apis.response_store import ResponseStore
from headrace.gateway.apis.responses_request import ResponsesBody, ResponsesRequest
from headrace.gateway.apis.responses_tools import TEXT_INPUT
from headrace.gateway.bodies import Json
from headrace.gateway.errors import ApiError, refusal
from headrace.text.answer import AnswerPiece

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "tool_choice",
    "top_p",
    "truncation",
)
# By type of item: how its id starts, the name of its events, and its text's field in the last one.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesJob(BlocksJob):
    def __init__(self, body: ResponsesBody, store: ResponseStore) -> None:
        request = ResponsesRequest(body, store)
        super().__init__(body, request.chat)
        if "message.output_text.logprobs" in body.include:
            raise refusal("include", body.include, "without logprobs; chat completions has those")
        if body.max_output_tokens is not None:
            self.inputs["max_tokens"] = body.max_output_tokens
        if body.truncation == "auto":
            self.inputs.setdefault("truncate_prompt_tokens", -1)
        self.field_names |= {"messages": "input", "max_tokens": "max_output_tokens"}
        self.recalled_bytes = request.recalled_bytes
        self._request, self._store = request, store if body.store else None
        self._packs_thoughts = "reasoning.encrypted_content" in body.include
        self._key, self._numbers = secrets.token_hex(20), itertools.count()
        self._output: list[Json] = []
        self.answer = {name: getattr(body, name) for name in _ECHOED} | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "tools": request.tools,
            "text": {"format": _echoed_format(body)},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
        }
        for name, value in self.answer.items():
            try:
                json.dumps(value, allow_nan=False)
            except ValueError:
                raise refusal(name, value, "free of numbers beyond 1e308") from None

    def began(self) -> Iterator[Json]:
        self.answer["model"] = self.model
        yield self._event("created", response=self.answer)
        yield self._event("in_progress", response=self.answer)

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        item: Json = {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "call":
            name, namespace, is_custom = self._request.toolbox.declared[block.name]
            kind = "custom_tool_call" if is_custom else "function_call"
            item = {"type": kind, "call_id": f"call_{secrets.token_hex(12)}", "name": name}
            item |= {_ITEMS[kind][2]: ""} | ({"namespace": namespace} if namespace else {})
        name = f"{_ITEMS[item['type']][0]}_{self._key}_{block.index}"
        self._output.append(item := {"id": name, **item, "status": "in_progress"})
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._item_event(block, "content_part.added", part=_part(block, ""))

    def grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        # A custom tool's text comes whole, since the model writes it as a string in JSON.
        if self._output[-1]["type"] != "custom_tool_call":
            yield self._text_event(block, "delta", delta=text)

    def closed(self, block: ContentBlock, is_whole: bool) -> Iterator[Json]:
        item, text = self._output[-1], block.text
        if item["type"] == "custom_tool_call":
            text = _text_input(text)
            yield self._text_event(block, "delta", delta=text)
        filled: Json = {_ITEMS[item["type"]][2]: text}
        named = {"name": item["name"]} if item["type"] == "function_call" else {}
        yield self._text_event(block, "done", **filled, **named)
        if block.kind != "call":
            filled = {"content": [_part(block, text)]}
            yield self._item_event(block, "content_part.done", part=_part(block, text))
        if block.kind == "reasoning" and self._packs_thoughts:
            filled["encrypted_content"] = packed(text)
        self._output[-1] = item | filled | {"status": "completed" if is_whole else "incomplete"}
        yield self._event("output_item.done", output_index=block.index, item=self._output[-1])

    def ended(self, finish_reason: str, last: AnswerPiece) -> Iterator[Json]:
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if finish_reason != "stop":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        self.answer = self.answer | ending | {"output": self._output, "usage": self._usage()}
        if self._store:
            self._store.add(self.answer, self._request.items)
        yield self._event(ending["status"], response=self.answer)

    def failure_events(self, error: ApiError, body: Json) -> list[Json]:
        """The SDKs raise on the key `error`; other clients wait for the response's end."""
        fields = {"code": error.code, "message": str(error), "param": error.param}
        event = {"type": "error", "sequence_number": next(self._numbers), **fields, **body}
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        whole = [item for item in self._output if item["status"] != "in_progress"]
        return [event, self._event("failed", response=self.answer | failed | {"output": whole})]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, block: ContentBlock, kind: str, **fields: Any) -> Json:
        part = {} if block.kind == "call" else {"content_index": 0}
        item = {"item_id": self._output[-1]["id"], "output_index": block.index}
        return self._event(kind, **item, **part, **fields)

    def _text_event(self, block: ContentBlock, stage: str, **fields: Any) -> Json:
        fields |= {"logprobs": []} if block.kind == "content" else {}
        return self._item_event(block, f"{_ITEMS[self._output[-1]['type']][1]}.{stage}", **fields)

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }


def _part(block: ContentBlock, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _text_input(arguments: str) -> str:
    """Of a call that was cut short, its start."""
    with suppress(ValueError, LookupError):
        return str(from_json(arguments, allow_partial="trailing-strings")[TEXT_INPUT])
    return ""


def _echoed_format(body: ResponsesBody) -> Json:
    form = body.text.format
    return form.model_dump(by_alias=True) if form.type == "json_schema" else {"type": form.type}
