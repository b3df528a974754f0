"""Checkpoints of random weights, with the configuration and the tensors of published models.

Each file in published/ says where its facts are from. A tensor is a name, a shape, a type, and if
the name has an N or an E, the layers that have it and the number of experts. Of a tower or an extra
prediction head, a tensor or two stand for all. `kept_layers` are those that a cut in depth keeps.
"""

import json
import math
from collections.abc import Iterator
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

FOLDER = Path(__file__).with_name("published")
NAMES = sorted(file.stem for file in FOLDER.glob("*.json"))
_TYPES = {
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
}
_PIECE = 2**24


class _Entry(NamedTuple):
    name: str
    shape: list[int]
    type: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _TYPES[self.type].itemsize


def write_random(name: str, folder: Path) -> None:
    """Cut in depth."""
    published = json.loads((FOLDER / f"{name}.json").read_text())
    config, kept = published["config"], published["kept_layers"]
    entries = _cut(
        config.get("text_config", config), list(_entries(published["tensors"], kept)), kept
    )
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    with (folder / "model.safetensors").open("wb") as file:
        for each in _write_header(file, entries):
            for start in range(0, count := math.prod(each.shape), _PIECE):
                file.write(_random(each, min(_PIECE, count - start)).view(torch.uint8).numpy().data)


def write_config(name: str, folder: Path) -> Any:
    """Of the whole model. Gives all that is known of it."""
    published = json.loads((FOLDER / f"{name}.json").read_text())
    (folder / "config.json").write_text(json.dumps(published["config"]))
    return published


def write_hollow(name: str, folder: Path) -> list[Path]:
    """Whole, in sparse files of zeros that take no room."""
    published = write_config(name, folder)
    entries, files = list(_entries(published["tensors"], None)), []
    starts = accumulate((each.size for each in entries), initial=0)
    for number, shard in groupby(zip(entries, starts, strict=False), lambda pair: pair[1] >> 31):
        files.append(folder / f"model-{number}.safetensors")
        with files[-1].open("wb") as file:
            own = _write_header(file, [entry for entry, _ in shard])
            file.truncate(file.tell() + sum(each.size for each in own))
    return files


def _write_header(file: BinaryIO, entries: list[_Entry]) -> list[_Entry]:
    """Gives the order of their data. safetensors itself would need all of that in memory."""
    header, end = dict[str, Any](__metadata__={"format": "pt"}), 0
    entries = sorted(entries, key=lambda each: -_TYPES[each.type].itemsize)
    for each in entries:
        offsets = [end, end := end + each.size]
        header[each.name] = {"dtype": each.type, "shape": each.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return entries


def _entries(tensors: list[list[Any]], kept: list[int] | None) -> Iterator[_Entry]:
    for name, shape, kind, *more in tensors:
        runs = [list(map(int, run.split("-"))) for run in more[0].split(",")] if more else []
        layers = [layer for run in runs for layer in range(run[0], run[-1] + 1)]
        numbers = [kept.index(each) for each in layers if each in kept] if kept else layers
        for number in numbers if more else [0]:
            for expert in range(more[1] if more[1:] else 1):
                own = name.replace(".N.", f".{number}.").replace(".E.", f".{expert}.")
                yield _Entry(own, shape, kind)


def _cut(config: dict[str, Any], entries: list[_Entry], kept: list[int]) -> list[_Entry]:
    depth, config["num_hidden_layers"] = config["num_hidden_layers"], len(kept)
    if interval := config.get("full_attention_interval"):
        kinds = ["linear_attention"] * (interval - 1) + ["full_attention"]
        config["layer_types"] = kinds * (depth // interval)
    if "layer_types" in config:
        config["layer_types"] = [config["layer_types"][layer] for layer in kept]
    if shared := config.get("num_kv_shared_layers"):
        config["num_kv_shared_layers"] = sum(layer >= depth - shared for layer in kept)
    if dense := config.get("first_k_dense_replace"):
        config["first_k_dense_replace"] = sum(layer < dense for layer in kept)
    if not (size := config.get("hidden_size_per_layer_input")):
        return entries
    return [
        each._replace(shape=[len(kept) * size if n == depth * size else n for n in each.shape])
        for each in entries
    ]


def _random(entry: _Entry, count: int) -> torch.Tensor:
    """Of about the size that trained weights have, so that tokens spread over the experts."""
    if entry.type == "U8":
        low, high = (119, 121) if entry.name.endswith("scales") else (0, 256)
        return torch.randint(low, high, [count], dtype=torch.uint8)
    is_factor = any(word in entry.name for word in ("norm.", "norm_", "scale", "scalar"))
    return torch.empty(count).normal_(float(is_factor), 0.02).to(_TYPES[entry.type])
