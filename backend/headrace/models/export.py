"""Writes a model as a self-contained folder. docs/export.md describes the format."""

import logging
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from headrace import disk, hub, manifest
from headrace.errors import ExportError, ModelError, first_line
from headrace.models.architecture import Architecture, LayerSource, sources_of
from headrace.models.checkpoint import Checkpoint
from headrace.models.families import read_architecture
from headrace.models.fused import layer_prefix

_log = logging.getLogger(__name__)


def export_model(model: str, target: Path) -> None:
    target = target.expanduser().resolve()
    try:
        _check_replaceable(target)
        folder = hub.fetch_description(model)
        architecture = read_architecture(folder)
        weights = hub.fetch_weights(model, folder, verify=True)
        small = [folder / name for name in hub.DESCRIPTION_FILES if (folder / name).is_file()]
        with disk.replacing(target) as aside:
            needed = sum(file.stat().st_size for file in (*weights, *small))
            disk.check_space(target.parent, needed, "The export")
            _write_weights(Checkpoint(weights, architecture), architecture, aside)
            for file in small:
                shutil.copyfile(file, aside / file.name)
            # Last, so that a folder with a manifest is a whole one.
            listing = manifest.manifest_for(sorted(aside.iterdir()))
            (aside / manifest.MANIFEST).write_text(listing, encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise ExportError(f"cannot export to {target}: {first_line(error)}") from error
    _log.info("Exported to %s", target)


def _check_replaceable(target: Path) -> None:
    """Only an empty folder or an earlier export may be replaced, so nobody loses a file."""
    present = {file.name for file in target.iterdir()} if target.exists() else set()
    try:
        ours = {manifest.MANIFEST, *manifest.read_manifest(target)} if present else set()
    except ModelError:
        ours = set()
    if foreign := sorted(present - ours):
        raise ExportError(
            f"cannot export to {target}: it holds {foreign[0]!r}, which no readable export lists;"
            " remove it, or give a new folder"
        )


def _write_weights(checkpoint: Checkpoint, architecture: Architecture, folder: Path) -> None:
    """A file for each layer, so that no more than one is in memory."""

    def write(owner: Architecture | LayerSource, prefix: str, number: int) -> None:
        tensors = {}
        for name, source in sources_of(owner).items():
            weight, bias = checkpoint.read(source)
            tensors[f"{prefix}{name}.weight"] = weight.contiguous()
            if bias is not None:
                tensors[f"{prefix}{name}.bias"] = bias
        file = folder / f"{manifest.WEIGHTS_PREFIX}{number:04}.safetensors"
        save_file(tensors, file)
        # safetensors makes a file private, whatever the umask; a server may run as another user.
        file.chmod(folder.stat().st_mode & 0o666)

    write(architecture, "", 0)
    for index, layer in enumerate(architecture.layers):
        write(layer, layer_prefix(index), index + 1)
