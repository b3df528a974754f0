"""Writes a GGUF model's small files into the cache, so that all else reads it as any other."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants

from headrace.errors import ModelError, first_line
from headrace.store.gguf.config import config_of
from headrace.store.gguf.header import Metadata, read_model
from headrace.store.gguf.tokenizer import end_tokens, has_tokenizer, tokenizer_of

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def described(files: Sequence[Path], with_tokenizer: bool) -> Path:
    metadata, entries = read_model(files)
    try:
        texts = {
            "config.json": json.dumps(config_of(metadata, entries)),
            "generation_config.json": json.dumps(_generation(metadata)),
        }
        if with_tokenizer and has_tokenizer(metadata):
            texts["tokenizer.json"], config = tokenizer_of(metadata)
            texts["tokenizer_config.json"] = json.dumps(config)
    except KeyError as error:
        raise ModelError(f"cannot use {files[0]}: it lacks {error}; convert it again") from error
    except Exception as error:
        raise ModelError(f"cannot use {files[0]}: {first_line(error)}") from error
    return _stored(texts)


def _generation(metadata: Metadata) -> dict[str, object]:
    given = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    # They are stored as float32.
    settings = {name: round(value, 6) for name, value in given.items() if value is not None}
    return {
        "eos_token_id": end_tokens(metadata),
        "do_sample": "temperature" in settings,
        **settings,
    }


def _stored(texts: dict[str, str]) -> Path:
    """The folder is named by its content, so it is never stale, and writers cannot disagree."""
    digest = hashlib.sha256()
    for text in texts.values():
        digest.update(text.encode())
    folder = Path(constants.HF_ASSETS_CACHE, "headrace", "gguf", digest.hexdigest()[:32])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            if not (folder / name).is_file():
                with tempfile.TemporaryDirectory(dir=folder) as aside:
                    with Path(aside, name).open("w", encoding="utf-8") as stream:
                        stream.write(text)
                        stream.flush()
                        os.fsync(stream.fileno())
                    Path(aside, name).replace(folder / name)
    except OSError as error:
        raise ModelError(
            f"cannot write the GGUF model's configuration to {folder}: {error.strerror}; name a"
            " folder that can be written in HF_ASSETS_CACHE"
        ) from error
    return folder
