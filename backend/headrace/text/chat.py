"""Turns chat messages into token ids with the model's template."""

import json
import re
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any

import tokenizers

from headrace.errors import InvalidRequestError, about, bad_field, brief, first_line
from headrace.text.calls.formats import is_mark
from headrace.text.calls.learning import learn_spelling
from headrace.text.conversation.effort import Effort, ThinkingSwitches
from headrace.text.conversation.messages import (
    IMAGE,
    Call,
    Conversation,
    Message,
    parse_conversation,
)
from headrace.text.conversation.probes import (
    TOOL,
    adapted,
    find_abilities,
    find_renderer,
    prints_images,
    turns,
)
from headrace.text.conversation.skeleton import Skeleton
from headrace.text.tokenizer import Tokenizer
from headrace.validation import checked_text

_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    """Gives the ids of transformers' `apply_chat_template`, with two differences.

    A conversation that the template would refuse, or print only in part, is adapted first.

    A special token spelled out in a message stays text, so that a user cannot end their turn and
    speak as the system. For that, the template's own special tokens go by secret aliases.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        plain, with_tools = (find_renderer(tokenizer.pretrained, tools) for tools in ([], [TOOL]))
        learned, printed = learn_spelling(with_tools), turns(plain)
        # Some tokenizers do not call the tokens that open a turn special.
        of_turns = {
            token_id: text
            for token_id, text in tokenizer.added_tokens.items()
            if is_mark(text) and text in printed and text not in learned.marks
        }
        secret = secrets.token_hex(16)
        self._swaps: dict[str, str] = {}
        for token_id, spelling in (tokenizer.special_tokens | of_turns).items():
            alias = f"{secret}x{token_id}x"
            self._swaps |= {spelling: alias, alias: spelling}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # By whether there are tools.
        self._abilities = {
            False: find_abilities(plain, [], learned.example),
            True: find_abilities(with_tools, [TOOL], learned.example),
        }
        self._switches = ThinkingSwitches.of(plain)
        self._prints_images = prints_images(plain)

    def encode(
        self,
        messages_json: str,
        tools_json: str = "",
        variables_json: str = "",
        thinks: bool | None = None,
        effort: Effort | None = None,
    ) -> list[int]:
        reserved, defaults = self._tokenizer.reserved_variables, self._tokenizer.template_variables
        given = parse_conversation(messages_json, tools_json, variables_json, reserved)
        variables = self._switches.variables(given.variables, thinks, effort)
        given = replace(given, variables=defaults | variables)
        if not self._tokenizer.pretrained.chat_template:
            raise InvalidRequestError(
                "messages needs a chat template, and this model has none; send text_input,"
                " or supply one with --chat-template",
                "messages",
            )
        if not self._prints_images and any(IMAGE in (m.content or "") for m in given.messages):
            raise InvalidRequestError(
                "messages has an image, but this model's chat template takes no images; send text"
                " alone, or use a vision model",
                "messages",
            )
        with about("messages"):
            try:
                text = self._render(hidden := self._swap(given))
            except RecursionError:
                raise bad_field("messages", messages_json, "nested less deeply") from None
        if hidden == given:
            return self._tokenizer.encode(text, add_special_tokens=False)
        aliased = self._aliased_tokenizer
        return list(aliased.encode_batch_fast([self._swap(text)], add_special_tokens=False)[0].ids)

    def _render(self, conversation: Conversation) -> str:
        """By the first plan under which the template takes it and leaves nothing out.

        Where there is none, the template is written to leave things out, and loses the least.
        """
        abilities, skeleton = self._abilities[bool(conversation.tools)], Skeleton(conversation)
        lossy: list[tuple[list[str], str]] = []
        for plan in abilities.plans:
            try:
                trial = abilities.renderer.render(adapted(skeleton.conversation, plan))
                prompt = abilities.renderer.render(adapted(conversation, plan))
            except Exception as error:  # a template may raise anything
                reason = brief(self._swap(first_line(error)))
                continue
            if not (missing := skeleton.missing_from(trial)):
                return prompt
            lossy.append((missing, prompt))
        if not lossy:
            raise InvalidRequestError(f"the chat template refused messages: {reason}")
        missing, prompt = min(lossy, key=lambda each: len(each[0]))
        lost = set(missing)
        for number, message in enumerate(conversation.messages):
            if message.role not in _ROLES and f"messages[{number}]" in lost:
                wanted = f"one of {', '.join(_ROLES)}, since the chat template leaves it out"
                raise bad_field(f"messages[{number}].role", self._swap(message.role), wanted)
        return prompt

    def _swap(self, value: Any) -> Any:
        """Exchanges special tokens and their aliases, in all strings within a value."""
        if isinstance(value, str):
            text = checked_text("a string in messages", value)
            return self._pattern.sub(lambda match: self._swaps[match[0]], text)
        if isinstance(value, list | tuple):
            return type(value)([self._swap(item) for item in value])
        if isinstance(value, dict):
            return {self._swap(key): self._swap(item) for key, item in value.items()}
        if isinstance(value, Conversation | Message | Call):
            return type(value)(*map(self._swap, vars(value).values()))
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
