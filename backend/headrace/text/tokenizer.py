"""A model's tokenizer, as transformers configures it."""

import inspect
import json
import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from headrace.errors import InvalidOptionError, brief
from headrace.store.source import Source
from headrace.text.loading import has_tokenizer, load_pretrained

_log = logging.getLogger(__name__)
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 upward.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {chr(byte): bytes([byte]) for byte in range(256)}
_BYTE_LEVEL |= {chr(0x100 + place): bytes([byte]) for place, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(self, source: Source) -> None:
        self.pretrained: Any = load_pretrained(source)
        self.template_variables = json.loads(source.options.default_chat_template_kwargs or "{}")
        self.backend: Any = self.pretrained.backend_tokenizer
        # Some tokenizer.json files carry settings from training; a prompt is never cut or padded.
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self._special_ids = {spelling: i for i, spelling in self.special_tokens.items()}
        self._is_byte_level = "ByteLevel" in repr(self.backend.decoder)
        for name in self.template_variables.keys() & self.reserved_variables:
            raise InvalidOptionError(
                f"default_chat_template_kwargs cannot set {brief(name)}; leave it out"
            )

    @cached_property
    def reserved_variables(self) -> set[str]:
        """These steer transformers, not the template: `chat_template` would replace it."""
        own = inspect.signature(self.pretrained.apply_chat_template).parameters
        return {*own, *self.pretrained.special_tokens_map, "messages", "conversations"}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call skips offsets and releases the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def piece(self, token_id: int) -> str:
        """One token's text, even if it is special."""
        return self.decode([token_id], skip_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token stands for in the middle of a text, which may be part of a character."""
        piece: str = self.backend.id_to_token(token_id) or ""
        if token_id in self.added_tokens and not _ONE_BYTE.fullmatch(piece):
            return piece.encode()
        if self._is_byte_level:
            return b"".join(_BYTE_LEVEL.get(letter) or letter.encode() for letter in piece)
        if byte := _ONE_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def has_text(self, token_id: int) -> bool:
        """False for special tokens, and for ids that only pad the model's vocabulary."""
        known = self.backend.id_to_token(token_id) is not None
        return known and token_id not in self.special_tokens

    def special_tokens_in(self, text: str) -> list[int]:
        """Those that the text spells out."""
        return [self._special_ids[each] for each in self._special_spellings.findall(text)]

    def special_token_starting(self, text: str) -> frozenset[int]:
        """That one token, or none."""
        found = self._special_spellings.match(text)
        return frozenset([self._special_ids[found[0]]] if found else [])

    def replace_special_tokens(self, text: str, by_id: Mapping[int, str]) -> str:
        return self._special_spellings.sub(
            lambda found: by_id.get(self._special_ids[found[0]], found[0]), text
        )

    @cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def check_size(self, model_vocab_size: int) -> None:
        size = self.backend.get_vocab_size(with_added_tokens=False)
        if not model_vocab_size / 2 <= size <= model_vocab_size:
            _log.warning(
                "Warning: the tokenizer has %d tokens and the model %d, so it is probably not this"
                " model's; check --tokenizer",
                size,
                model_vocab_size,
            )

    def check_draft_model(self, draft: Source) -> None:
        """Ordinary tokens must have the same ids. Added ones vary within a family."""
        if has_tokenizer(draft):
            both = (self, Tokenizer(draft))
            mine, theirs = (each.backend.get_vocab(with_added_tokens=False) for each in both)
            if mine != theirs:
                raise InvalidOptionError(
                    "its vocabulary is not the model's; use one of the same family, or ngram"
                )

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """A word's tokens at the start of a text, and after a space."""
        plain = self.encode(word.lstrip() or word, add_special_tokens=False)
        spaced = self.encode(" " + word.lstrip(), add_special_tokens=False) if word.strip() else []
        # Where the space is a token of its own, the plain spelling covers both.
        redundant = spaced[-len(plain) :] == plain
        return {tuple(ids) for ids in (plain, [] if redundant else spaced) if ids}
