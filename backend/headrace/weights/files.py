"""The tensors in a checkpoint's files, read one at a time."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from headrace.errors import ModelError, first_line


class WeightFiles:
    """A file is opened anew for each tensor: pages that stayed mapped would count as resident."""

    def __init__(self, files: Sequence[Path]) -> None:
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
            with safe_open(file, framework="pt") as tensors:
                if wanted is None:
                    return dict.fromkeys(tensors.keys(), torch.empty(0))
                return {wanted: tensors.get_tensor(wanted)}
        except pickle.UnpicklingError as error:
            raise ModelError(
                f"cannot read {file}: it holds more than plain tensors, and could run code;"
                " use the model's safetensors"
            ) from error
        except Exception as error:
            raise ModelError(f"cannot read {file}: {first_line(error)}; fetch it again") from error

    def _unpickled(self, file: Path) -> dict[str, Tensor]:
        if file in self._loaded:
            return self._loaded[file]
        mappable = zipfile.is_zipfile(file)
        self._loaded.clear()
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=mappable)
        tensors = {name: value.detach() for name, value in content.items()}
        if not mappable:
            self._loaded[file] = tensors
        return tensors
