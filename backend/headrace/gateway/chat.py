"""/v1/chat/completions."""

import secrets

from headrace.gateway import logprobs
from headrace.gateway.bodies import ChatBody, Json
from headrace.gateway.call_parser import CallParser, CallPiece, Parsed
from headrace.gateway.errors import refusal
from headrace.gateway.guides import guide_of
from headrace.gateway.job import Job, finish_reason
from headrace.gateway.tools import ToolUse
from headrace_client import Completion


class ChatJob(Job):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        self._tools = ToolUse.of(body)
        for_text = guide_of(body)
        super().__init__(body, self._tools.guide(for_text))
        self._calls_are_listed = for_text is not None and not self._tools.is_forced
        if self._tools.is_forced:  # there is no text for them to end, only a call to break
            self.inputs |= {"stop_words": None, "stop_token_ids": None}
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", body.top_logprobs, "left out, unless logprobs is true")
        self._top = body.top_logprobs if body.logprobs else None
        offered = body.tools if self._tools.functions else []
        self.inputs |= {
            "messages": [_for_template(message) for message in body.messages],
            "tools": [tool.model_dump(exclude_none=True) for tool in offered] or None,
            "chat_template_kwargs": body.chat_template_kwargs,
            "num_top_log_probs": self._top,
        }
        if body.max_completion_tokens is not None:
            self.inputs["max_tokens"] = body.max_completion_tokens
        # For each sequence that has begun.
        self._parsers: dict[int, CallParser] = {}

    def choice(self, result: Completion) -> Json:
        parsed = self._parse(result)
        message: Json = {"role": "assistant", "content": parsed.content, "refusal": None}
        if parsed.calls:
            calls = [_call(piece) for piece in parsed.calls]
            message |= {"content": parsed.content or None, "tool_calls": calls}
        return self._choice(result, message=message)

    def deltas(self, piece: Completion) -> list[Json]:
        is_first = piece.index not in self._parsers
        parsed = self._parse(piece)
        delta: Json = {"role": "assistant"} if is_first else {}
        if parsed.content or (is_first and not self._tools.functions):
            delta["content"] = parsed.content
        if parsed.calls:
            delta["tool_calls"] = [{"index": each.index} | _call(each) for each in parsed.calls]
        choices = [self._choice(piece, delta=delta)]
        if piece.finish_reason and delta:
            # As OpenAI does, since some clients read no further than the reason.
            choices.append(choices[0] | {"delta": {}, "logprobs": None})
            choices[0]["finish_reason"] = None
        return choices if delta or piece.finish_reason or piece.top_logprobs else []

    def _parse(self, piece: Completion) -> Parsed:
        if piece.index not in self._parsers:
            names = {each.name for each in self._tools.functions}
            self._parsers[piece.index] = CallParser(names, self._calls_are_listed)
        if not self._tools.functions:
            return Parsed(piece.text)
        parsed = self._parsers[piece.index].push(piece.text, is_last=bool(piece.finish_reason))
        calls = [each for each in parsed.calls if self._tools.allows_several or each.index == 0]
        # A forced call that was cut short before its name is no answer to the user.
        return Parsed("" if self._tools.is_forced else parsed.content, calls)

    def _choice(self, piece: Completion, **said: Json) -> Json:
        reason, parser = finish_reason(piece), self._parsers[piece.index]
        has_called = reason == "stop" and parser.count and not parser.is_within_a_call
        ranked = None if self._top is None else logprobs.for_chat(piece.top_logprobs, self._top)
        return {
            "index": piece.index,
            **said,
            "logprobs": ranked,
            "finish_reason": "tool_calls" if has_called else reason,
        }


def _for_template(message: Json) -> Json:
    # OpenAI's newer name for the system, which chat templates do not know.
    return message | {"role": "system"} if message.get("role") == "developer" else message


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
