"""Finds a model's files in a folder or on the Hugging Face hub, fetching only what is needed."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from huggingface_hub.errors import LocalEntryNotFoundError as NotCachedError
from huggingface_hub.utils.tqdm import tqdm

from headrace import disk, manifest
from headrace.errors import ModelError, brief, first_line

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
DESCRIPTION_FILES = [
    *VOCABULARY_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
]


def fetch_description(model: str) -> Path:
    """The model's folder, with its configuration and tokenizer but perhaps no weights yet."""
    if Path(model).expanduser().is_dir():
        folder = Path(model).expanduser().resolve()
    else:
        folder = _download(model, [*DESCRIPTION_FILES, _WEIGHTS_INDEX])
    if manifest.is_export(folder):
        manifest.checked_files(folder, weights=False)
    if not (folder / "config.json").is_file():
        raise ModelError(
            f"{brief(model)} has no config.json; give a model in the Hugging Face format"
        )
    return folder


def fetch_weights(model: str, folder: Path, verify: bool = False) -> list[Path]:
    """The weight files of the model whose description is in `folder`.

    With `verify`, an export's are read through and compared with their checksums.
    """
    if manifest.is_export(folder):
        return manifest.checked_files(folder, weights=True, checksums=verify)
    names = [_WEIGHTS]
    if (folder / _WEIGHTS_INDEX).is_file():
        names = sorted(set(read_json(folder / _WEIGHTS_INDEX).get("weight_map", {}).values()))
    files = [folder / name for name in names]
    if not Path(model).expanduser().is_dir() and not all(file.is_file() for file in files):
        # The folder's name is its commit, so the weights are of the same one.
        _download(model, names, revision=folder.name, large=True)
    for file in files:
        if not file.is_file():
            raise ModelError(f"{brief(model)} has no {file.name}; weights must be safetensors")
    return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def _download(
    model: str, names: list[str], revision: str | None = None, large: bool = False
) -> Path:
    unknown = f"the model {model!r} is not a folder, and"
    try:
        if large:
            files = snapshot_download(
                model, revision=revision, allow_patterns=names, tqdm_class=_NoProgress, dry_run=True
            )
            needed = sum(file.file_size or 0 for file in files if file.will_download)
            disk.check_space(Path(constants.HF_HUB_CACHE), needed, "The download")
        bars = None if large else _NoProgress
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=names, tqdm_class=bars)
        )
    except HFValidationError as error:
        raise ModelError(f"{unknown} is no hub id such as owner/name; check the path") from error
    except GatedRepoError as error:
        raise ModelError(
            f"the model {model!r} is gated; accept its terms on the hub and set HF_TOKEN"
        ) from error
    except (HfHubHTTPError, NotCachedError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            remedy = "the hub does not offer it; check the name, or set HF_TOKEN if it is private"
        else:
            remedy = "the hub cannot be reached; check the network and HF_HUB_OFFLINE"
        raise ModelError(f"{unknown} {remedy}") from error
    except Exception as error:  # a full disk, or any of the HTTP library's own errors
        raise ModelError(f"cannot download {model!r}: {first_line(error)}") from error
