"""The tokenizer and the chat templates in a GGUF file's metadata."""

from itertools import groupby
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from headrace.errors import ModelError, brief
from headrace.store.gguf.header import Metadata
from headrace.store.vocabulary import CONTROL, NORMAL, UNKNOWN, UNUSED, from_pieces

_KEY, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    pattern: str | None = None
    # Whether GPT-2's own pattern comes after that.
    as_gpt2: bool = False
    composes: bool = False
    # These take a word that is in the vocabulary whole, and start a text with its first token.
    is_like_llama3: bool = False


# A file has only the name of its way of splitting.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 olmo": _Splitting(as_gpt2=True),
        "smollm starcoder refact": _Splitting(_DIGIT, as_gpt2=True),
        "llama3 llama-v3 llama-bpe": _Splitting(_words(_DIGITS), is_like_llama3=True),
        "dbrx smaug-bpe": _Splitting(_words(_DIGITS)),
        "qwen2 deepseek-r1-qwen": _Splitting(_words(_DIGIT), composes=True),
        "tekken pixtral": _Splitting(_cased_words(_DIGIT), is_like_llama3=True),
        "gpt-4o": _Splitting(_cased_words(_DIGITS, _SUFFIX + "?")),
    }.items()
    for name in names.split()
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end token, where the original often has several.
_ENDS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
)


def has_tokenizer(metadata: Metadata) -> bool:
    return bool(metadata.get(_KEY + "tokens"))


def end_tokens(metadata: Metadata) -> list[int]:
    named = {metadata.get(f"{_KEY}{role}_token_id") for role in ("eos", "eot", "eom")}
    listed = zip(
        metadata.get(_KEY + "tokens", ()), metadata.get(_KEY + "token_type", ()), strict=False
    )
    spelled = {at for at, (token, kind) in enumerate(listed) if kind == CONTROL and token in _ENDS}
    return sorted(each for each in named | spelled if each is not None)


def tokenizer_of(metadata: Metadata) -> tuple[str, dict[str, Any]]:
    """The text of tokenizer.json, and the content of tokenizer_config.json."""
    tokens, kind = metadata[_KEY + "tokens"], metadata[_KEY + "model"]
    kinds = metadata.get(_KEY + "token_type") or [NORMAL] * len(tokens)
    splitting = _SPLITTINGS.get(name := metadata.get(_KEY + "pre", ""))
    if kind == "llama":
        backend, starts = _sentencepiece(metadata, tokens, kinds), True
    elif kind == "gpt2" and splitting:
        backend = _byte_level(tokens, kinds, metadata[_KEY + "merges"], splitting)
        starts = splitting.is_like_llama3
    else:
        raise ModelError(
            f"its tokenizer is {brief(kind)} with the splitting {brief(name)}, which Headrace does"
            " not know; pass --tokenizer with the original model"
        )
    ids = {role: metadata.get(f"{_KEY}{key}_token_id", -1) for role, key in _ROLES.items()}
    config: dict[str, Any] = {role: tokens[at] for role, at in ids.items() if 0 <= at < len(tokens)}
    if metadata.get(_KEY + "add_bos_token", starts) and "bos_token" in config:
        first = {"id": "first", "ids": [ids["bos_token"]], "tokens": [config["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing("first $A", special_tokens=[first])
    templates = [
        {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": text}
        for key, text in metadata.items()
        if f"{key}.".startswith(_TEMPLATE + ".")
    ]
    config["chat_template"] = templates if templates[1:] else metadata.get(_TEMPLATE)
    return backend.to_str(), config | {"tokenizer_class": "PreTrainedTokenizerFast"}


def _sentencepiece(metadata: Metadata, tokens: list[str], kinds: list[int]) -> Any:
    spaced = metadata.get(_KEY + "add_space_prefix", True)
    backend = from_pieces(tokens, kinds, metadata[_KEY + "scores"], spaced)
    if metadata["general.architecture"] == "phi3":  # its markers take the white space after them
        markers = {t for t, kind in zip(tokens, kinds, strict=True) if kind == CONTROL}
        backend.add_special_tokens(
            [AddedToken(token, rstrip=True) for token in sorted(markers - {"<s>", "<|endoftext|>"})]
        )
    return backend


def _byte_level(tokens: list[str], kinds: list[int], merges: list[str], split: _Splitting) -> Any:
    learned, used = (
        max(at for at, kind in enumerate(kinds, 1) if wanted(kind))
        for wanted in (NORMAL.__eq__, UNUSED.__ne__)
    )
    vocabulary = {token: at for at, token in enumerate(tokens[:learned])}
    pairs = [merge.partition(" ")[::2] for merge in merges]
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, pairs, ignore_merges=split.is_like_llama3)
    )
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split.as_gpt2)]
    if split.pattern:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(split.pattern), "isolated"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if split.composes:
        backend.normalizer = normalizers.NFC()
    # In turn, since each that is new takes the next id.
    added = (at for at in range(used) if kinds[at] != NORMAL)
    for is_special, run in groupby(added, lambda at: kinds[at] in (UNKNOWN, CONTROL, UNUSED)):
        add = backend.add_special_tokens if is_special else backend.add_tokens
        add([AddedToken(tokens[at], normalized=False) for at in run])
    if backend.token_to_id(tokens[used - 1]) != used - 1:
        raise ModelError("its vocabulary has a token twice; pass --tokenizer")
    return backend
