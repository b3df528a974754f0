"""Finds a model's files in a folder or on the Hugging Face hub, fetching only what is needed."""

import errno
import glob
import json
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RevisionNotFoundError,
)
from huggingface_hub.errors import LocalEntryNotFoundError as NotCachedError
from huggingface_hub.utils.tqdm import tqdm

from headrace import disk, manifest
from headrace.errors import ModelError, brief, first_line
from headrace.hub_mirror import http_status, snapshot

# In order of preference. Each may be one file, or shards and an index.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
CHAT_TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    CHAT_TEMPLATE_FILE,
    "added_tokens.json",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
# transformers keeps all templates but the default one here, such as `tool_use`.
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
CONFIG_FILES = ("config.json", "generation_config.json")
CODE_FILES = "*.py"


def fetch_description(model: str, revision: str | None = None, code: bool = False) -> Path:
    """The model's folder, with its configuration and tokenizer but perhaps no weights yet."""
    folder = _folder(model, revision, code, [manifest.MANIFEST, manifest.WEIGHTS_INDEX])
    if manifest.is_export(folder):
        # Its own code is checked with the rest, though it runs only if it is trusted.
        if not code and any(name.endswith(".py") for name in manifest.read_manifest(folder)):
            folder = _folder(model, revision, True, [])
        manifest.checked_files(folder, weights=False)
    if not (folder / "config.json").is_file():
        raise ModelError(
            f"{brief(model)} has no config.json; give a model in the Hugging Face format"
        )
    return folder


def fetch_tokenizer(name: str, code: bool = False) -> Path:
    return _folder(name, None, code, [])


def fetch_weights(model: str, folder: Path, verify: bool = False) -> list[Path]:
    """The weight files of the model whose description is in `folder`.

    With `verify`, an export's are read through and compared with their checksums.
    """

    def absent(*names: str, large: bool = True) -> list[str]:
        if not _is_folder(model) and not all((folder / name).is_file() for name in names):
            # The folder's name is its commit, so the weights are of the same one.
            _download(model, list(map(glob.escape, names)), folder.name, large)
        return [name for name in names if not (folder / name).is_file()]

    if manifest.is_export(folder):
        absent(*manifest.read_manifest(folder))
        return manifest.checked_files(folder, weights=True, checksums=verify)
    # What is here already comes first, so that a cached model needs no network.
    for name in sorted(_WEIGHTS, key=lambda name: not any(folder.glob(f"{name}*"))):
        index = folder / (name + _INDEX)
        if not index.is_file() and not absent(name):
            return [folder / name]
        if not absent(index.name, large=False):
            shards = _shards(index)
            if missing := absent(*shards):
                raise ModelError(f"{brief(model)} has no {missing[0]}, which {index.name} lists")
            return [folder / shard for shard in shards]
    raise ModelError(f"{brief(model)} has no weights: neither {' nor '.join(_WEIGHTS)}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _folder(name: str, revision: str | None, code: bool, more: list[str]) -> Path:
    if _is_folder(name):
        return Path(name).expanduser().resolve()
    patterns = [*CONFIG_FILES, *TOKENIZER_FILES, _NAMED_TEMPLATES, *more, *[CODE_FILES] * code]
    return _download(name, patterns, revision, large=False)


def _shards(index: Path) -> list[str]:
    homes = read_json(index).get("weight_map")
    names = list(homes.values()) if isinstance(homes, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ModelError(f"{index} must have a weight_map from tensors to files beside it")
    return sorted(set(names))


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def _download(model: str, patterns: list[str], revision: str | None, large: bool) -> Path:
    unknown = f"the model {model!r} is not a folder, and"
    wanted: dict[str, Any] = {"revision": revision, "allow_patterns": patterns}
    try:
        if large:
            files = snapshot_download(model, **wanted, tqdm_class=_NoProgress, dry_run=True)
            needed = sum(file.file_size or 0 for file in files if file.will_download)
            if large := bool(files):
                disk.check_space(Path(constants.HF_HUB_CACHE), needed, "The download")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")  # the error follows
            progress = None if large else _NoProgress
            probes = ("config.json", *VOCABULARY_FILES)  # a tokenizer may come alone
            return snapshot(model, probes, **wanted, tqdm_class=progress)
    except HFValidationError as error:
        raise ModelError(f"{unknown} is no hub id such as owner/name; check the path") from error
    except Exception as error:
        causes = (error, error.__cause__)
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            problem = (
                f"the model {model!r} is gated; accept its terms on the hub, and set HF_TOKEN to a"
                " token of that account"
            )
        elif any(isinstance(cause, RevisionNotFoundError) for cause in causes):
            named = brief(revision or constants.DEFAULT_REVISION)
            problem = f"the model {model!r} has no revision {named}; check --revision"
        elif constants.HF_HUB_OFFLINE:
            problem = f"{unknown} is not all in the cache; unset HF_HUB_OFFLINE to download it"
        elif any(http_status(cause) in (401, 403, 404) for cause in causes):
            asked = "the name and --revision" if revision else "the name"
            remedy = f"check {asked}, or set HF_TOKEN if it is private"
            problem = f"{unknown} the hub does not offer it; {remedy}"
        elif isinstance(error, HfHubHTTPError | NotCachedError):
            problem = f"{unknown} the hub cannot be reached; check the network"
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = (
                f"cannot download {model!r}: {constants.HF_HUB_CACHE} is full; make room there, or"
                " name another folder in HF_HOME"
            )
        else:  # too little room, or any of the HTTP library's own errors
            problem = f"cannot download {model!r}: {first_line(error)}"
        raise ModelError(problem) from error
