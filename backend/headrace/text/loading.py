"""Finds a tokenizer's files, and makes sure that what loads from them is the real thing."""

from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, ModelError, first_line
from headrace.store import hub
from headrace.store.source import Source
from headrace.text import pieces


def has_tokenizer(source: Source) -> bool:
    return any((source.tokenizer_folder / name).is_file() for name in hub.VOCABULARY_FILES)


def load_pretrained(source: Source) -> Any:
    """A transformers tokenizer that has a `backend_tokenizer` and the right chat template."""
    folder = source.tokenizer_folder
    if not has_tokenizer(source):
        raise ModelError(f"{folder} has no tokenizer; add its files, or pass --tokenizer")
    try:
        pretrained = _load(folder, source.options.trust_remote_code)
        converted = not (folder / "tokenizer.json").is_file()
        model_file, backend = folder / "tokenizer.model", pretrained.backend_tokenizer
        if converted and model_file.is_file() and pieces.disagrees(model_file, backend):
            raise ValueError(
                "converted from tokenizer.model, it gives other ids than SentencePiece"
            )
    except HeadraceError:
        raise
    except Exception as error:
        raise ModelError(
            f"cannot load the tokenizer in {folder}: {first_line(error)};"
            " --tokenizer takes one from elsewhere"
        ) from error
    pretrained.chat_template = source.chat_template or pretrained.chat_template or _template(folder)
    return pretrained


def _load(folder: Path, trusted: bool) -> Any:
    import transformers  # pulls in torch, unless that was ruled out first

    config = hub.read_optional_json(folder / "tokenizer_config.json")
    name = str(config.get("tokenizer_class"))
    if name.startswith("InternLM2") and (folder / "tokenizer.model").is_file():
        pretrained = pieces.internlm2_tokenizer(folder / "tokenizer.model", config)
        if (folder / hub.CHAT_TEMPLATE_FILE).is_file():
            pretrained.chat_template = None
        return pretrained
    # Denied its code, transformers would quietly put a generic tokenizer in its place.
    needs_code = "Tokenizer" in str(config.get("auto_map")) and not hasattr(transformers, name)
    if needs_code and not trusted:
        raise ModelError(
            f"the tokenizer in {folder} needs the code that comes with it; read that and then"
            " pass --trust-remote-code, or pass --tokenizer"
        )
    if needs_code or not (folder / "tokenizer.json").is_file():
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=needs_code)
    # A named class would rebuild the pipeline in its own way, whatever tokenizer.json says.
    pretrained = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if pretrained.eos_token is None:  # as for GPT-2, whose class alone names its special tokens
        named = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        for role, token in named.special_tokens_map.items():
            if isinstance(token, str) and token in pretrained.get_added_vocab():
                setattr(pretrained, role, getattr(pretrained, role) or token)
    return pretrained


def _template(folder: Path) -> str | None:
    if (folder / hub.CHAT_TEMPLATE_FILE).is_file():
        return (folder / hub.CHAT_TEMPLATE_FILE).read_text(encoding="utf-8")
    return hub.read_optional_json(folder / "chat_template.json").get("chat_template")
