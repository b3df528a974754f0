"""Downloads from a hub that may be a mirror which describes a branch by a commit it cannot list.

transformers asks for files by name and never notices. The hub client's `snapshot_download` fails
there, or takes the few files that are cached for the whole model.
"""

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_url,
    list_repo_tree,
    model_info,
    snapshot_download,
)
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError


def snapshot(model: str, probes: Sequence[str], revision: str | None, **options: Any) -> Path:
    """`snapshot_download`, from such a mirror at the commit that it serves `probes` from.

    The repository need hold only one of those files.
    """
    branch = revision or constants.DEFAULT_REVISION
    if re.fullmatch("[0-9a-f]{40}", branch) or not _is_unlisted(model, branch):
        return Path(snapshot_download(model, revision=branch, **options))
    try:
        commit = _served_commit(model, branch, probes)
    except Exception:
        with suppress(LocalEntryNotFoundError):
            return Path(snapshot_download(model, revision=branch, local_files_only=True, **options))
        raise
    folder = Path(snapshot_download(model, revision=commit or branch, **options))
    with suppress(OSError):  # the cache may be read-only
        _point_branch_at(folder, branch)
    return folder


def http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_unlisted(model: str, branch: str) -> bool:
    commit = None
    try:
        commit = model_info(model, revision=branch, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        next(iter(list_repo_tree(model, revision=commit)), None)
    except Exception as error:  # on any other, the download turns to the cache or says why not
        return commit is not None and http_status(error) == 404
    return False


def _served_commit(model: str, branch: str, probes: Sequence[str]) -> str | None:
    for name in probes:
        with suppress(RemoteEntryNotFoundError):
            return get_hf_file_metadata(hf_hub_url(model, name, revision=branch)).commit_hash
    return None


def _point_branch_at(folder: Path, branch: str) -> None:
    """A start offline finds the folder by this, and a download by commit does not write it."""
    ref = folder.parents[1] / "refs" / branch
    ref.parent.mkdir(parents=True, exist_ok=True)
    draft = ref.with_name(uuid.uuid4().hex)
    draft.write_text(folder.name)
    draft.replace(ref)
