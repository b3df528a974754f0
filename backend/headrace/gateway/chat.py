"""/v1/chat/completions."""

import secrets
from dataclasses import replace

from headrace.gateway import logprobs
from headrace.gateway.bodies import ChatBody, Json
from headrace.gateway.errors import refusal
from headrace.gateway.job import Job, finish_reason
from headrace.gateway.output_formats import OutputFormat, output_format_of
from headrace.gateway.tools import tool_choice_of
from headrace.text.calls.choice import GUIDE_TYPE
from headrace.text.calls.parser import CallPiece, Parsed
from headrace_client import Completion


class ChatJob(Job):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        for_text = output_format_of(body)
        self._tools = tools = tool_choice_of(body, for_text)
        super().__init__(
            body, OutputFormat("tools", GUIDE_TYPE, tools.encode()) if tools else for_text
        )
        if tools and tools.is_forced:  # there is no text for them to end, only a call to break
            self.inputs |= {"stop_words": None, "stop_token_ids": None}
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", body.top_logprobs, "left out, unless logprobs is true")
        self._top = body.top_logprobs if body.logprobs else None
        offered = body.tools if tools else []
        self.inputs |= {
            "messages": body.messages,
            "tools": [tool.model_dump(exclude_none=True) for tool in offered] or None,
            "chat_template_kwargs": body.chat_template_kwargs,
            "num_top_log_probs": self._top,
        }
        if body.max_completion_tokens is not None:
            self.inputs["max_tokens"] = body.max_completion_tokens
        self._begun: set[int] = set()

    def choice(self, result: Completion) -> Json:
        parsed = self._parse(result)
        message: Json = {"role": "assistant", "content": parsed.content, "refusal": None}
        if parsed.calls:
            calls = [_call(piece) for piece in parsed.calls]
            message |= {"content": parsed.content or None, "tool_calls": calls}
        return self._choice(result, parsed, message=message)

    def deltas(self, piece: Completion) -> list[Json]:
        is_first, parsed = piece.index not in self._begun, self._parse(piece)
        self._begun.add(piece.index)
        delta: Json = {"role": "assistant"} if is_first else {}
        if parsed.content or (is_first and not self._tools):
            delta["content"] = parsed.content
        if parsed.calls:
            delta["tool_calls"] = [{"index": each.index} | _call(each) for each in parsed.calls]
        choices = [self._choice(piece, parsed, delta=delta)]
        if piece.finish_reason and delta:
            # As OpenAI does, since some clients read no further than the reason.
            choices.append(choices[0] | {"delta": {}, "logprobs": None})
            choices[0]["finish_reason"] = None
        return choices if delta or piece.finish_reason or piece.top_logprobs else []

    def _parse(self, piece: Completion) -> Parsed:
        """With tools, the detokenizer has read the calls."""
        if not self._tools:
            return Parsed(piece.text)
        parsed = Parsed.decode(piece.text)
        # A forced call that was cut short before its name is no answer to the user.
        return replace(parsed, content="") if self._tools.is_forced else parsed

    def _choice(self, piece: Completion, parsed: Parsed, **said: Json) -> Json:
        reason = finish_reason(piece)
        has_called = reason == "stop" and parsed.are_calls_whole
        ranked = None if self._top is None else logprobs.for_chat(piece.top_logprobs, self._top)
        return {
            "index": piece.index,
            **said,
            "logprobs": ranked,
            "finish_reason": "tool_calls" if has_called else reason,
        }


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
