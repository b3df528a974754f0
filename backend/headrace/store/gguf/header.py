"""Reads a GGUF file's metadata and its list of tensors.

The `gguf` package makes an array of each token, which costs seconds and hundreds of megabytes.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.errors import ModelError, brief, first_line

Metadata = dict[str, Any]
# Those that are read, each with the weights and the bytes of a block.
TYPES = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q8_0": (32, 34),
    "IQ4_NL": (32, 18),
    "IQ4_XS": (256, 136),
    "Q2_K": (256, 84),
    "Q3_K": (256, 110),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}
_TYPE_NAMES = (
    "F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS"
    " IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8"
    " Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4"
)
_NAMES_BY_NUMBER = dict(enumerate(_TYPE_NAMES.split()))
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_AGAIN = "fetch it again"


class TensorInfo(NamedTuple):
    file: Path
    type: str
    # With the inputs last.
    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        weights, size = TYPES[self.type]
        return math.prod(self.shape) // weights * size

    def mapped(self) -> npt.NDArray[np.uint8]:
        """Its bytes. They count as this process's memory only while the array lasts."""
        return np.asarray(np.memmap(self.file, np.uint8, "c", self.start, self.size))


def is_gguf(file: Path) -> bool:
    """Ollama keeps them under names with no suffix."""
    if file.suffix.lower() == ".gguf":
        return True
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(4) == b"GGUF"
    return False


def read_model(files: Sequence[Path]) -> tuple[Metadata, dict[str, TensorInfo]]:
    """Of a file that is split, the first part has the metadata."""
    parts = list(map(_read_file, files))
    metadata = parts[0][0]
    entries = {name: entry for _, own in parts for name, entry in own.items()}
    if (count := metadata.get("split.count") or 1) != len(files):
        raise ModelError(
            f"{files[0]} is one of {count} parts, but {len(files)} were found; keep the names that"
            " they were written with, such as NAME-00001-of-00002.gguf"
        )
    for number, (file, (own, _)) in enumerate(zip(files, parts, strict=True)):
        listed = own.get("split.no", 0), own.get("split.tensors.count", len(entries))
        if listed != (number, len(entries)):
            raise ModelError(f"{file} does not fit the other parts of its model; fetch them again")
    return metadata, entries


def _read_file(file: Path) -> tuple[Metadata, dict[str, TensorInfo]]:
    try:
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise ModelError(f"{file} does not start as a GGUF file does; {_AGAIN}")
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(file, data).header()
    except OSError as error:
        raise ModelError(f"cannot read {file}: {first_line(error)}") from error
    except (struct.error, ArithmeticError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(f"the header of {file} is cut short or damaged; {_AGAIN}") from error


class _Reader:
    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self._file, self._data, self._at = file, data, 4

    def header(self) -> tuple[Metadata, dict[str, TensorInfo]]:
        version, tensors, keys = self._numbers("IQQ")
        if version not in (2, 3):
            raise ModelError(
                f"{self._file} has GGUF version {version}; use a little-endian one of 2 or 3"
            )
        metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(keys)}
        listed = {self._text(): self._place() for _ in range(tensors)}
        start = self._at + -self._at % int(metadata.get("general.alignment", 32))
        entries = {name: self._entry(name, start, *place) for name, place in listed.items()}
        return metadata, entries

    def _place(self) -> tuple[tuple[int, ...], int, int]:
        shape = self._numbers(f"{self._numbers('I')[0]}Q")[::-1]
        kind, offset = self._numbers("IQ")
        return shape, kind, offset

    def _entry(
        self, name: str, start: int, shape: tuple[int, ...], kind: int, at: int
    ) -> TensorInfo:
        type_name = _NAMES_BY_NUMBER.get(kind, str(kind))
        entry = TensorInfo(self._file, type_name, shape, start + at)
        if type_name not in TYPES:
            problem = f"has the type {type_name}; use a file with only {', '.join(TYPES)}"
        elif not shape or 0 in shape or shape[-1] % TYPES[type_name][0] or entry.start % 4:
            problem = f"has a shape or a place that {type_name} cannot have; {_AGAIN}"
        elif entry.start + entry.size > len(self._data):
            problem = f"ends past the end of the file, which is cut short; {_AGAIN}"
        else:
            return entry
        raise ModelError(f"in {self._file}, the tensor {brief(name)} {problem}")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._numbers(_SCALARS[kind])[0]
        kind, count = self._numbers("IQ")
        if kind in _SCALARS:
            return list(self._numbers(f"{count}{_SCALARS[kind]}"))
        return [self._value(kind) for _ in range(count)]

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        numbers = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return numbers

    def _text(self) -> str:
        start = self._at + 8
        self._at = start + _LENGTH.unpack_from(self._data, self._at)[0]
        if self._at > len(self._data):
            raise OverflowError
        return self._data[start : self._at].decode(errors="replace")
