"""A model's tokenizer, as transformers configures it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.errors import ModelError, first_line
from headrace.hub import VOCABULARY_FILES, read_json
from headrace.source import Source


def has_tokenizer(source: Source) -> bool:
    return any((source.tokenizer_folder / name).is_file() for name in VOCABULARY_FILES)


def _needs_own_code(folder: Path) -> bool:
    """Denied its code, transformers would quietly put a generic tokenizer in its place."""
    import transformers

    file = folder / "tokenizer_config.json"
    config = read_json(file) if file.is_file() else {}
    known = hasattr(transformers, str(config.get("tokenizer_class")))
    return bool(config.get("auto_map")) and not known and "Tokenizer" in str(config["auto_map"])


class Tokenizer:
    def __init__(self, source: Source) -> None:
        folder, trusted = source.tokenizer_folder, source.options.trust_remote_code
        if not has_tokenizer(source):
            raise ModelError(f"{folder} has no tokenizer; add its files, or pass --tokenizer")
        from transformers import AutoTokenizer  # pulls in torch, unless that was ruled out first

        if not trusted and _needs_own_code(folder):
            raise ModelError(
                f"the tokenizer in {folder} needs the code that comes with it; read that and then"
                " pass --trust-remote-code, or pass --tokenizer"
            )
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
            self.backend: Any = self.pretrained.backend_tokenizer
        except Exception as error:
            raise ModelError(
                f"cannot load the tokenizer in {folder}: {first_line(error)};"
                " --tokenizer takes one from elsewhere"
            ) from error
        if source.chat_template:
            self.pretrained.chat_template = source.chat_template
        # Some tokenizer.json files carry settings from training; a prompt is never cut or padded.
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {i: t.content for i, t in added.items() if t.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call skips offsets and releases the GIL.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=True))

    def piece(self, token_id: int) -> str:
        """One token's text, even if it is special."""
        return str(self.backend.decode([token_id], skip_special_tokens=False))

    def has_text(self, token_id: int) -> bool:
        """False for special tokens, and for ids that only pad the model's vocabulary."""
        known = self.backend.id_to_token(token_id) is not None
        return known and token_id not in self.special_tokens

    def has_words_of(self, other: "Tokenizer") -> bool:
        """Whether ordinary tokens have the same ids in both. Added ones vary within a family."""
        mine, theirs = (each.backend.get_vocab(with_added_tokens=False) for each in (self, other))
        return bool(mine == theirs)

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """A word's tokens at the start of a text, and after a space."""
        plain = self.encode(word.lstrip() or word, add_special_tokens=False)
        spaced = self.encode(" " + word.lstrip(), add_special_tokens=False) if word.strip() else []
        # Where the space is a token of its own, the plain spelling covers both.
        redundant = spaced[-len(plain) :] == plain
        return {tuple(ids) for ids in (plain, [] if redundant else spaced) if ids}
