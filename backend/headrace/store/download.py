"""Downloads from the Hugging Face hub by file name, as transformers does, so that mirrors work."""

import errno
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm

from headrace.errors import ModelError, brief, first_line
from headrace.store import disk


def small_files(
    model: str, revision: str | None, names: Sequence[str], last: Sequence[str]
) -> Path | None:
    """The folder with those of the files that the model has. A name may be a pattern.

    Those in `last` come once all others are in. So if one of them is cached, the cache is whole,
    and will do while the hub cannot be reached.
    """
    unreachable: list[Exception] = []

    def fetch(name: str, offline: bool = False) -> Path | None:
        try:
            file: Path | None = _file(
                model, revision, name, local_files_only=offline, tqdm_class=_NoProgress
            )
        except errors.LocalEntryNotFoundError as error:
            unreachable.append(error)
            return None
        return file

    with _explained(model, revision), ThreadPoolExecutor(len(names)) as pool:
        try:
            others = [name for name in _matching(model, revision, names) if name not in last]
        except Exception as error:
            unreachable.append(error)
        else:
            list(pool.map(fetch, others))
        offline = bool(unreachable)
        found = [file for name in last if (file := fetch(name, offline))]
        if unreachable and not (found and offline):
            raise unreachable[0]
    return found[0].parent if found else None


def large_files(model: str, commit: str | None, names: Sequence[str]) -> None:
    """Those of them that the model has, if there is room."""
    with _explained(model, commit), ThreadPoolExecutor(8) as pool:
        plans = pool.map(lambda name: _file(model, commit, name, dry_run=True), names)
        if needed := [each for each in plans if each and each.will_download]:
            size = sum(each.file_size or 0 for each in needed)
            disk.check_space(Path(constants.HF_HUB_CACHE), size, "The download")
            list(pool.map(lambda each: _file(model, commit, each.filename), needed))


def chosen_files(
    model: str, revision: str | None, choose: Callable[[list[str]], list[str]]
) -> list[Path]:
    """Those that `choose` names of all that the model has; or with no hub, that the cache has."""
    with _explained(model, revision):
        try:
            listed, offline = list_repo_files(model, revision=revision), False
        except Exception as error:
            try:
                cached = Path(snapshot_download(model, revision=revision, local_files_only=True))
            except errors.LocalEntryNotFoundError:
                raise error from None
            listed, offline = [str(file.relative_to(cached)) for file in cached.rglob("*")], True
    names = choose(listed)
    if missing := [name for name in names if name not in listed]:
        place = f"the cache of {model!r}" if offline else repr(model)
        raise ModelError(f"{place} has no file {brief(missing[0])}; check the name")
    if not offline:
        large_files(model, revision, names)
    with _explained(model, revision):
        return [_file(model, revision, name, local_files_only=offline) for name in names]


def _file(model: str, revision: str | None, name: str, **options: Any) -> Any:
    """None if the model has no such file. What is known of a commit needs no question."""
    known = try_to_load_from_cache(model, name, revision=revision) if _is_commit(revision) else None
    if known is None or isinstance(known, str):
        with suppress(errors.RemoteEntryNotFoundError):
            found = hf_hub_download(model, name, revision=revision, **options)
            return Path(found) if isinstance(found, str) else found
    return None


def _matching(model: str, revision: str | None, names: Sequence[str]) -> list[str]:
    """The names to ask for. Another program may have cached only a part of a commit, so that is
    asked for every plain name once. The cache then knows them all, also those that are absent.
    """
    plain = [name for name in names if "*" not in name] if _is_commit(revision) else []
    known = (try_to_load_from_cache(model, name, revision=revision) for name in plain)
    if plain and all(known) and "*.py" not in names:
        return []
    listed = list_repo_files(model, revision=revision)
    return list({*plain, *(file for file in listed if any(fnmatch(file, n) for n in names))})


def _is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    unknown = f"the model {model!r} is not a folder, and"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")  # the error follows
            yield
    except errors.HFValidationError as error:
        raise ModelError(f"{unknown} is no hub id such as owner/name; check the path") from error
    except Exception as error:
        causes = (error, error.__cause__)
        statuses = {getattr(getattr(c, "response", None), "status_code", None) for c in causes}
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            problem = (
                f"the model {model!r} is gated; accept its terms on the hub, and set HF_TOKEN to a"
                " token of that account"
            )
        elif any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
            named = brief(revision or constants.DEFAULT_REVISION)
            problem = f"the model {model!r} has no revision {named}; check --revision"
        elif constants.HF_HUB_OFFLINE:
            problem = f"{unknown} is not all in the cache; unset HF_HUB_OFFLINE to download it"
        elif statuses & {401, 403, 404}:
            asked = "the name and --revision" if revision else "the name"
            remedy = f"check {asked}, or set HF_TOKEN if it is private"
            problem = f"{unknown} the hub does not offer it; {remedy}"
        elif isinstance(error, errors.HfHubHTTPError | errors.LocalEntryNotFoundError):
            problem = f"{unknown} the hub cannot be reached; check the network"
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = (
                f"cannot download {model!r}: {constants.HF_HUB_CACHE} is full; make room there, or"
                " name another folder in HF_HOME"
            )
        else:  # too little room, or any of the HTTP library's own errors
            problem = f"cannot download {model!r}: {first_line(error)}"
        raise ModelError(problem) from error
