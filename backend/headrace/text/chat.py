"""Turns chat messages into token ids with the model's template."""

import json
import re
import secrets
from functools import cached_property
from typing import Any

import tokenizers

from headrace.errors import InvalidRequestError, bad_field, brief, first_line
from headrace.sampling_params import checked_text
from headrace.text.tokenizer import Tokenizer

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


class ChatTemplate:
    """Gives the ids of transformers' `apply_chat_template`, with one difference.

    A special token spelled out in a message stays text, so that a user cannot end their turn and
    speak as the system. For that, the template's own special tokens go by secret aliases.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        secret = secrets.token_hex(16)
        self._swaps: dict[str, str] = {}
        for token_id, spelling in tokenizer.special_tokens.items():
            alias = f"{secret}x{token_id}x"
            self._swaps |= {spelling: alias, alias: spelling}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, messages_json: str) -> list[int]:
        messages = _parse(messages_json)
        if not self._tokenizer.pretrained.chat_template:
            raise InvalidRequestError(
                "messages needs a chat template, and this model has none; send text_input,"
                " or supply one with --chat-template"
            )
        try:
            hidden = self._swap(messages)
        except RecursionError:
            raise bad_field("messages", messages_json, "nested less deeply") from None
        try:
            text = self._tokenizer.pretrained.apply_chat_template(
                hidden, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            reason = brief(self._swap(first_line(error)))
            raise InvalidRequestError(f"the chat template refused messages: {reason}") from error
        if hidden == messages:
            return self._tokenizer.encode(text, add_special_tokens=False)
        return list(self._aliased_tokenizer.encode(self._swap(text), add_special_tokens=False).ids)

    def _swap(self, value: Any) -> Any:
        """Exchanges special tokens and their aliases, in all strings of a JSON value."""
        if isinstance(value, str):
            text = checked_text("a string in messages", value)
            return self._pattern.sub(lambda match: self._swaps[match[0]], text)
        if isinstance(value, list):
            return [self._swap(item) for item in value]
        if isinstance(value, dict):
            return {self._swap(key): self._swap(item) for key, item in value.items()}
        return value

    @cached_property
    def _aliased_tokenizer(self) -> Any:
        """A copy in which the special tokens keep their ids, but are spelled as their aliases."""
        definition = json.loads(self._tokenizer.backend.to_str())
        model, swaps = definition["model"], self._swaps
        for token in definition["added_tokens"]:
            token["content"] = swaps.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {swaps.get(piece, piece): i for piece, i in model["vocab"].items()}
        else:
            model["vocab"] = [[swaps.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token") in swaps:
            model["unk_token"] = swaps[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if swaps.keys().isdisjoint([*pair, "".join(pair)])
            ]
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _parse(messages_json: str) -> list[dict[str, Any]]:
    try:
        messages = json.loads(messages_json)
    except (ValueError, RecursionError):
        raise bad_field("messages", messages_json, f"JSON such as {_EXAMPLE}") from None
    if not isinstance(messages, list) or not messages:
        raise bad_field("messages", messages, f"a list that is not empty, such as {_EXAMPLE}")
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            raise bad_field(f"messages[{index}]", message, "an object with a role and a content")
        for key in ("role", "content"):
            checked_text(f"messages[{index}].{key}", message.get(key))
    return messages
