"""Rewrites of a conversation, one for each thing that a template may be unable to print.

Each loses nothing, and leaves alone a conversation that does not have that thing.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from headrace.text.conversation.messages import (
    THOUGHT_KEYS,
    Call,
    Conversation,
    Json,
    Message,
    function_of,
    properties_of,
    with_function,
)
from headrace.text.conversation.skeleton import KEYWORDS

_OFFER = "You can call these functions:\n<tools>\n{}\n</tools>\nTo call one, answer with\n{}"
_DOCUMENTS = "Use these documents to answer:\n<documents>\n{}\n</documents>"
# Without it, a small model answers a result with the same call again. Left in earlier turns, it
# would keep the model from calling anything for the next question.
_AFTER_RESULTS = "Now put this result in plain words, unless you need another function."
# For a turn that a template demands and that nobody took.
_FILLERS = {"user": Message("user", "Go on."), "assistant": Message("assistant", "Noted.")}


def tools_as_text(conversation: Conversation, example: str) -> Conversation:
    """`example` is a call, as the model is to spell it."""
    if not conversation.tools:
        return conversation
    offer = _OFFER.format("\n".join(map(_json, conversation.tools)), example)
    return replace(_instructed(conversation, offer), tools=[])


def documents_as_text(conversation: Conversation) -> Conversation:
    if not conversation.documents:
        return conversation
    listed = _DOCUMENTS.format("\n".join(map(_json, conversation.documents)))
    return replace(_instructed(conversation, listed), documents=[])


def content_in_thought(conversation: Conversation) -> Conversation:
    """For a template that has no other place before its calls for what was said there."""

    def merged(message: Message) -> Message:
        if not (message.calls and message.content):
            return message
        thought = f"{message.others.get(THOUGHT_KEYS[0]) or ''}\n\n{message.content}".lstrip()
        others = message.others | dict.fromkeys(THOUGHT_KEYS, thought)
        return replace(message, content=None, others=others)

    return replace(conversation, messages=[merged(each) for each in conversation.messages])


def complete_tools(conversation: Conversation) -> Conversation:
    def complete(function: Json) -> Json:
        parameters = function.get("parameters") or {}
        parameters = {"type": "object", **parameters, "properties": properties_of(function)}
        return function | {
            "description": function.get("description") or "",
            "parameters": parameters,
        }

    tools = [with_function(tool, complete(function_of(tool))) for tool in conversation.tools]
    return replace(conversation, tools=tools)


def schemas_as_text(conversation: Conversation) -> Conversation:
    """Into the description, for each function with more than plain parameters."""

    def described(function: Json) -> Json:
        if all(_is_plain(*each) for each in properties_of(function).items()):
            return function
        schema = f"The JSON schema of its arguments: {_json(function['parameters'])}"
        return function | {"description": f"{function.get('description') or ''} {schema}".lstrip()}

    tools = [with_function(tool, described(function_of(tool))) for tool in conversation.tools]
    return replace(conversation, tools=tools)


def calls_as_text(conversation: Conversation) -> Conversation:
    """In the Hermes format, which is read under every template."""

    def spelled(message: Message) -> Message:
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        lines = [message.content, *(f"<tool_call>\n{_json(c)}\n</tool_call>" for c in calls)]
        return replace(message, content="\n".join(filter(None, lines)), calls=())

    messages = results_as_text(conversation).messages
    return replace(conversation, messages=[spelled(message) for message in messages])


def results_as_text(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for turn, results in _turns(conversation.messages):
        answers, strays = _paired(turn, results)
        calls = _calls(turn)
        # Results may come in any order, and their ids are not shown.
        named = [
            (f"call {place + 1}, {calls[place].name}" if len(calls) > 1 else "the call", result)
            for place, result in sorted(answers.items())
        ]
        messages += [*turn, *_told(strays, named)]
    if conversation.messages[-1].role == "tool":
        messages[-1] = _joined([messages[-1], Message("user", _AFTER_RESULTS)])
    return replace(conversation, messages=messages)


def stray_results_as_text(conversation: Conversation) -> Conversation:
    """Those that do not follow their call."""
    messages: list[Message] = []
    for turn, results in _turns(conversation.messages):
        answers, strays = _paired(turn, results)
        messages += [*turn, *answers.values(), *_told(strays)]
    return replace(conversation, messages=messages)


def one_call_a_turn(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for turn, results in _turns(conversation.messages):
        if not turn or len(turn[0].calls) < 2:
            messages += [*turn, *results]
            continue
        answers, strays = _paired(turn, results)
        for place, call in enumerate(turn[0].calls):
            speaker = Message(turn[0].role, None) if place else turn[0]
            messages.append(replace(speaker, calls=(call,)))
            messages += [answers[place]] if place in answers else []
        messages += strays
    return replace(conversation, messages=messages)


def short_ids(conversation: Conversation) -> Conversation:
    """Nine letters or digits, and the same in every later turn, so that the prefix cache holds."""

    def short(given: str | None, otherwise: str) -> str:
        if given and re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256((given or otherwise).encode()).hexdigest()[:9]

    messages: list[Message] = []
    for turn, results in _turns(conversation.messages):
        answers, strays = _paired(turn, results)
        where = len(messages)
        calls = [
            replace(call, id=short(call.id, f"{where}.{place}"))
            for place, call in enumerate(_calls(turn))
        ]
        messages += [replace(each, calls=tuple(calls)) for each in turn]
        messages += [replace(each, call_id=calls[place].id) for place, each in answers.items()]
        messages += [replace(each, call_id=short(each.call_id, f"{where}")) for each in strays]
    return replace(conversation, messages=messages)


def one_system_message(conversation: Conversation) -> Conversation:
    """Those at the start are joined. A later one keeps its place, in the user's voice."""
    opening = list(takewhile(lambda message: message.role == "system", conversation.messages))
    rest = [
        replace(message, role="user") if message.role == "system" else message
        for message in conversation.messages[len(opening) :]
    ]
    return replace(conversation, messages=[_joined(opening), *rest] if opening else rest)


def system_in_first_user(conversation: Conversation) -> Conversation:
    return _system_in_user(conversation, 0)


def system_in_last_user(conversation: Conversation) -> Conversation:
    """For a template that prints it only if the user spoke last."""
    is_printed = conversation.messages[-1].role == "user"
    return conversation if is_printed else _system_in_user(conversation, -1)


def user_first(conversation: Conversation) -> Conversation:
    messages = conversation.messages[:]
    start = sum(1 for _ in takewhile(lambda message: message.role == "system", messages))
    if start == len(messages) or messages[start].role != "user":
        messages.insert(start, _FILLERS["user"])
    return replace(conversation, messages=messages)


def alternating_roles(conversation: Conversation) -> Conversation:
    """Calls and results count as nobody's turn."""
    messages: list[Message] = []
    last_speaker = "assistant"
    for speaker, run in groupby(conversation.messages, lambda m: None if m.calls else m.role):
        if speaker not in _FILLERS:
            messages += run
            continue
        if speaker == last_speaker:
            messages.append(_FILLERS["assistant" if speaker == "user" else "user"])
        messages.append(_joined(list(run)))
        last_speaker = speaker
    return replace(conversation, messages=messages)


def _instructed(conversation: Conversation, text: str) -> Conversation:
    (first, *rest), added = conversation.messages, Message("system", text)
    opening = [_joined([first, added])] if first.role == "system" else [added, first]
    return replace(conversation, messages=[*opening, *rest])


def _is_plain(name: str, schema: object) -> bool:
    keys = schema.keys() if isinstance(schema, dict) else set()
    return name not in KEYWORDS and keys <= {"type", "description", "title", "default"}


def _system_in_user(conversation: Conversation, which: int) -> Conversation:
    system, *messages = conversation.messages
    if system.role != "system":
        return conversation
    users = [place for place, message in enumerate(messages) if message.role == "user"]
    if users:
        messages[users[which]] = replace(_joined([system, messages[users[which]]]), role="user")
    else:
        messages.insert(0, replace(system, role="user"))
    return replace(conversation, messages=messages)


def _turns(messages: list[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Each message that is no result, with the results after it. The first may have no message."""
    turn: list[Message] = []
    results: list[Message] = []
    for message in messages:
        if message.role == "tool":
            results.append(message)
        else:
            yield turn, results
            turn, results = [message], []
    yield turn, results


def _calls(turn: list[Message]) -> tuple[Call, ...]:
    return turn[0].calls if turn else ()


def _paired(
    turn: list[Message], results: list[Message]
) -> tuple[dict[int, Message], list[Message]]:
    """The results by their call's place, and those of no call. Equal ids go in order."""
    waiting: dict[str | None, list[int]] = {}
    for place, call in reversed(list(enumerate(_calls(turn)))):
        waiting.setdefault(call.id, []).append(place)
    answers, strays = {}, []
    for result in results:
        if places := waiting.get(result.call_id):
            answers[places.pop()] = result
        else:
            strays.append(result)
    return answers, strays


def _told(strays: list[Message], named: Sequence[tuple[str, Message]] = ()) -> list[Message]:
    results = [*named, *(("the call", result) for result in strays)]
    texts = [f"Result of {call}:\n{result.content}" for call, result in results]
    return [Message("user", "\n\n".join(texts))] if results else []


def _joined(messages: list[Message]) -> Message:
    texts = filter(None, (message.content for message in messages))
    return replace(messages[0], content="\n\n".join(texts))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
