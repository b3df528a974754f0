"""The manifest that makes a folder an export: its format version, and a checksum for each file."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace.errors import ModelError, brief, first_line

MANIFEST = "headrace.json"
# Format 2 added rotated int8 weights. A tensor's type tells which it is, so both are read alike.
FORMAT_VERSION = 2
WEIGHTS_PREFIX = "fused-"
WEIGHTS_INDEX = "model.safetensors.index.json"
_AGAIN = "export the model again"


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(f"{WEIGHTS_PREFIX}*.safetensors"))


def is_fused(file: Path) -> bool:
    """Whether a file of weights has our names. An export with an index keeps the source's."""
    return file.name.startswith(WEIGHTS_PREFIX) and not file.with_name(WEIGHTS_INDEX).exists()


def manifest_for(files: Iterable[Path]) -> str:
    listed = {file.name: {"bytes": file.stat().st_size, "sha256": _digest(file)} for file in files}
    return json.dumps({"format_version": FORMAT_VERSION, "files": listed}, indent=2) + "\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    """The listed files, by name."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        # Before anything else is read, since a newer format may have changed the rest.
        if version not in range(1, FORMAT_VERSION + 1):
            raise ModelError(
                f"the export {folder} has format_version {brief(version)}, and this Headrace reads"
                f" up to {FORMAT_VERSION}; upgrade Headrace, or {_AGAIN}"
            )
        files = {name: (e["bytes"], e["sha256"]) for name, e in manifest["files"].items()}
    except FileNotFoundError:
        raise ModelError(
            f"the export {folder} is incomplete: it has no {MANIFEST}; {_AGAIN}"
        ) from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(folder, MANIFEST, f"cannot be read ({first_line(error)})") from error
    if "config.json" not in files or any(Path(name).name != name for name in files):
        raise _damaged(folder, MANIFEST, "lists the wrong files")
    return files


def checked_files(folder: Path, *, weights: bool, checksums: bool = True) -> list[Path]:
    """An export's weight files, or all its others, once they are known to be whole."""
    files = []
    for name, (size, digest) in read_manifest(folder).items():
        if name.startswith(WEIGHTS_PREFIX) != weights:
            continue
        file = folder / name
        try:
            if file.stat().st_size != size:
                raise _damaged(folder, name, f"has {file.stat().st_size} bytes instead of {size}")
            if checksums and _digest(file) != digest:
                raise _damaged(folder, name, "does not match its checksum")
        except OSError as error:
            raise _damaged(folder, name, f"cannot be read ({error.strerror})") from error
        files.append(file)
    return files


def _damaged(folder: Path, name: str, problem: str) -> ModelError:
    return ModelError(f"the export {folder} is damaged: {name} {problem}; {_AGAIN}")


def _digest(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
