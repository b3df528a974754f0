"""/v1/chat/completions."""

import secrets
from typing import Any, ClassVar, Literal

from pydantic import Field

from headrace.gateway.apis import logprobs
from headrace.gateway.apis.choices import ChoicesJob, finish_reason
from headrace.gateway.bodies import (
    OPENAI_HINTS,
    Count,
    FunctionBody,
    GenerationBody,
    Json,
    Lenient,
    Strict,
    TopCount,
    validated,
)
from headrace.gateway.conversation import Calling, Chat, tool_call
from headrace.gateway.errors import refusal
from headrace.gateway.output_formats import output_format_of
from headrace.text.answer import AnswerPiece
from headrace.text.calls.parser import Part
from headrace.text.conversation.effort import Effort
from headrace_client import Completion

_CHOICES = 'none, auto, required, allowed_tools or {"type": "function", "function": {"name": "…"}}'
_FOR_THE_TEMPLATE = ("add_generation_prompt", "continue_final_message", "documents")


class Tool(Strict):
    type: Literal["function"] = "function"
    function: FunctionBody
    cache_control: Any = None


class _Name(Lenient):
    name: Any = None


class _Named(Lenient):
    function: _Name


class _Allowed(Lenient):
    mode: Literal["auto", "required"]
    tools: list[_Named] = Field(fail_fast=True)


class ChatBody(GenerationBody):
    idle_values: ClassVar[Json] = GenerationBody.idle_values | {
        "add_special_tokens": False,
        "echo": False,
        "modalities": ["text"],
    }
    hints = (*OPENAI_HINTS, "metadata", "prediction", "store", "verbosity")

    # The tokenizer's model checks what is in them.
    messages: list[Json] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    # vLLM's additions.
    include_reasoning: bool = True
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Json] | None = None


def chat_of(body: ChatBody) -> Chat:
    given = {name: each for name in _FOR_THE_TEMPLATE if (each := getattr(body, name)) is not None}
    return Chat(
        body.messages,
        [tool.function for tool in body.tools],
        _calling(body.tool_choice, body.parallel_tool_calls),
        output_format_of(body),
        body.chat_template_kwargs | given,
        effort=body.reasoning_effort,
    )


def _calling(choice: Any, allows_several: bool) -> Calling:
    if choice in ("none", "auto", "required"):
        return Calling(choice, allows_several)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        where = "tool_choice.allowed_tools"
        allowed = validated(_Allowed, choice.get("allowed_tools"), where)
        names = [
            (f"{where}.tools[{number}].function.name", tool.function.name)
            for number, tool in enumerate(allowed.tools)
        ]
        return Calling(allowed.mode, allows_several, tuple(names))
    named = choice.get("function") if isinstance(choice, dict) else None
    if not isinstance(named, dict):
        raise refusal("tool_choice", choice, _CHOICES)
    return Calling("required", False, (("tool_choice.function.name", named.get("name")),))


class ChatJob(ChoicesJob):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        self._chat = chat = chat_of(body)
        super().__init__(body, chat.guide, chat.inputs())
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", body.top_logprobs, "left out, unless logprobs is true")
        self._top = self.inputs["num_top_log_probs"] = body.top_logprobs if body.logprobs else None
        if body.max_completion_tokens is not None:
            self.inputs["max_tokens"] = body.max_completion_tokens
        self._shows_reasoning = body.include_reasoning
        self._begun: set[int] = set()

    def choice(self, result: Completion) -> Json:
        answer = self._read(result)
        message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
        if calls := [_call(part) for part in answer.calls]:
            message |= {"content": answer.content or None, "tool_calls": calls}
        return self._choice(result, answer, message=message | self._reasoning(answer))

    def deltas(self, piece: Completion) -> list[Json]:
        is_first, answer = piece.index not in self._begun, self._read(piece)
        self._begun.add(piece.index)
        delta: Json = ({"role": "assistant"} if is_first else {}) | self._reasoning(answer)
        if answer.content or (is_first and not self._chat.tool_choice):
            delta["content"] = answer.content
        if calls := answer.calls:
            delta["tool_calls"] = [{"index": each.index} | _call(each) for each in calls]
        choices = [self._choice(piece, answer, delta=delta)]
        if piece.finish_reason and delta:
            # As OpenAI does, since some clients read no further than the reason.
            choices.append(choices[0] | {"delta": {}, "logprobs": None})
            choices[0]["finish_reason"] = None
        return choices if delta or piece.finish_reason or piece.top_logprobs else []

    def usage_so_far(self) -> Json:
        details = {"reasoning_tokens": self.usage.reasoning}
        return super().usage_so_far() | {"completion_tokens_details": details}

    def _read(self, piece: Completion) -> AnswerPiece:
        self.usage.count_answer(piece, answer := self._chat.read(piece))
        return answer

    def _reasoning(self, answer: AnswerPiece) -> Json:
        """Under vLLM's name, and under DeepSeek's."""
        thought = self._shows_reasoning and answer.reasoning
        return {"reasoning": thought, "reasoning_content": thought} if thought else {}

    def _choice(self, piece: Completion, answer: AnswerPiece, **said: Json) -> Json:
        reason = finish_reason(piece)
        has_called = reason == "stop" and answer.are_calls_whole
        ranked = None if self._top is None else logprobs.for_chat(piece.top_logprobs, self._top)
        return {
            "index": piece.index,
            **said,
            "logprobs": ranked,
            "finish_reason": "tool_calls" if has_called else reason,
        }


def _call(part: Part) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.text}}
    return tool_call(f"call_{secrets.token_hex(12)}", part.name, part.text)
