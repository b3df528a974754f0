"""From a file's path, or `owner/repo:Q4_K_M`, to all the parts of one GGUF model."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from headrace.errors import ModelError, brief
from headrace.store import download
from headrace.store.gguf.header import is_gguf

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def gguf_files(model: str, revision: str | None) -> list[Path]:
    """None if `model` does not name a GGUF one."""
    path = Path(model).expanduser()
    if path.is_dir():
        return []
    if path.is_file() and is_gguf(path):
        return _present(path.absolute().parent, _parts(path.name))
    if path.suffix.lower() == ".gguf":
        in_repository = re.fullmatch(r"(\w[^/:]*/[^/:]+)[/:](.+)", model)
        if not in_repository or Path(in_repository[1]).is_dir():
            raise ModelError(f"there is no file {brief(model)}; check the path")
        return download.chosen_files(in_repository[1], revision, lambda _: _parts(in_repository[2]))
    place, _, kind = model.rpartition(":")
    if not place or not re.fullmatch(r"[\w.-]+", kind):
        return []
    if not (folder := Path(place).expanduser().absolute()).is_dir():
        return download.chosen_files(place, revision, partial(_of_kind, place, kind))
    names = (str(file.relative_to(folder)) for file in folder.rglob("*.gguf"))
    return _present(folder, _of_kind(place, kind, names))


def _parts(name: str) -> list[str]:
    if not (split := _SPLIT.search(name)):
        return [name]
    numbers = range(1, max(int(split[2]), 1) + 1)
    return [_SPLIT.sub(f"-{number:05}-of-{split[2]}", name) for number in numbers]


def _present(folder: Path, names: list[str]) -> list[Path]:
    for name in names:
        if not (folder / name).is_file():
            raise ModelError(f"{folder} lacks {name}, which is a part of the model; fetch it too")
    return [folder / name for name in names]


def _of_kind(place: str, kind: str, names: Iterable[str]) -> list[str]:
    # A projector for images may have a type in its name too.
    files = [name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name]
    models = sorted({_parts(name)[0] for name in files})
    ending = re.compile(rf"(^|[-._/]){re.escape(kind)}\.gguf$", re.IGNORECASE)
    found = [name for name in models if ending.search(_SPLIT.sub("", name))]
    # Where the same model is there whole and in parts, either will do.
    if len({Path(_SPLIT.sub("", name)).name for name in found}) == 1:
        return _parts(min(found, key=len))
    if found:
        raise ModelError(
            f"{brief(place)} has several files of {kind}: {', '.join(found)}; give one, as"
            f" {place}/{found[0]}"
        )
    raise ModelError(
        f"{brief(place)} has no GGUF file of {brief(kind)}; it has {', '.join(models) or 'none'}"
    )
