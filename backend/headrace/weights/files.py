"""The tensors in a checkpoint's files, read one at a time."""

import json
import pickle
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from headrace.errors import ModelError, brief, first_line

_MAPPED_BYTES = 2**22


class WeightFiles:
    """A file is opened anew every few tensors: pages that stayed mapped would count as resident."""

    def __init__(self, files: Sequence[Path], mapped: bool = True) -> None:
        self._mapped = mapped
        # The safetensors file that is open, and the bytes that it has given.
        self._open: dict[Path, Any] = {}
        self._given = 0
        # The latest file in torch's old format, which cannot be mapped.
        self._loaded: dict[Path, dict[str, Tensor]] = {}
        self.homes = {name: file for file in files for name in self._read(file, None)}

    def tensor(self, name: str) -> Tensor:
        tensor = self._read(self.homes[name], name)[name]
        # Older safetensors files, GPT-2's among them, do not pad their header.
        return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor

    def _read(self, file: Path, wanted: str | None) -> dict[str, Tensor]:
        """All the file's names. Only the wanted one is sure to have its tensor."""
        try:
            if file.suffix != ".safetensors":
                return self._unpickled(file)
            if file not in self._open:
                backend = "mmap" if self._mapped else "pread"
                self._open, self._given = {file: safe_open(file, "pt", backend=backend)}, 0
            if wanted is None:
                return dict.fromkeys(self._open[file].keys(), torch.empty(0))
            tensor = self._open[file].get_tensor(wanted)
            self._given += tensor.nbytes
            if self._mapped and self._given > _MAPPED_BYTES:
                self._open.clear()
            return {wanted: tensor}
        except pickle.UnpicklingError as error:
            raise ModelError(
                f"cannot read {file}: it holds more than plain tensors, and could run code;"
                " use the model's safetensors"
            ) from error
        except Exception as error:
            reason = _where_it_is_cut(file) or first_line(error)
            raise ModelError(f"cannot read {file}: {reason}; fetch it again") from error

    def _unpickled(self, file: Path) -> dict[str, Tensor]:
        if file in self._loaded:
            return self._loaded[file]
        mappable = self._mapped and zipfile.is_zipfile(file)
        self._loaded.clear()
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=mappable)
        tensors = {name: value.detach() for name, value in content.items()}
        if not mappable:
            self._loaded[file] = tensors
        return tensors


def _where_it_is_cut(file: Path) -> str | None:
    """safetensors itself says only that the file is incomplete."""
    with (
        suppress(OSError, ValueError, LookupError, TypeError, AttributeError),
        file.open("rb") as stream,
    ):
        length = int.from_bytes(stream.read(8), "little")
        if (present := file.stat().st_size - 8 - length) >= 0:
            header = json.loads(stream.read(length))
            ends = {
                name: each["data_offsets"][1]
                for name, each in header.items()
                if name != "__metadata__"
            }
            _, name = min((end, name) for name, end in ends.items() if end > present)
            return f"it is cut short within the tensor {brief(name)}"
    return None
