"""Reads an adapter's weights, and checks them against the model's."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.errors import ModelError, brief
from headrace.ops.adapters import Site, Update
from headrace.ops.grouped import Array
from headrace.store.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from headrace.weights.lora.config import read_config
from headrace.weights.sharding import Shard
from headrace.weights.slicing import rows_by_module
from headrace.weights.spec import Matrix, WeightMap
from headrace.weights.tensors import NamedTensors

_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")


class _Pair(NamedTuple):
    down: Array
    up: Array
    scale: float


@dataclass(frozen=True)
class Lora:
    # By module.
    pairs: dict[str, _Pair]
    # Of all that it computes with.
    digest: bytes

    @property
    def rank(self) -> int:
        return max(len(pair.down) for pair in self.pairs.values())


def adaptable(weights: WeightMap) -> Iterator[tuple[int, str, Matrix]]:
    """The linear layers of attention and of dense MLPs, each with its part and its name there."""
    for number, part in enumerate(weights.parts[1:], 1):
        for name, weight in part.items():
            if isinstance(weight, Matrix) and weight.least_bits < 16:
                yield number, name, weight


class Sites:
    """One rank's share of each matrix that adapters may change."""

    def __init__(self, weights: WeightMap, shard: Shard) -> None:
        self.shapes: list[Site] = []
        self._places: dict[str, tuple[int, int, range, Array]] = {}
        for site, (_, _, matrix) in enumerate(adaptable(weights)):
            wanted = shard.slice_of(matrix)
            rows = rows_by_module(matrix, wanted)
            self.shapes.append(Site(tuple(map(len, rows)), len(wanted.inputs)))
            for section, module in enumerate(matrix.modules):
                self._places[module] = site, section, wanted.inputs, rows[section].numpy()

    def updates(self, lora: Lora) -> list[Update]:
        """In the order that a step uses them."""
        return [
            Update(
                site, section, pair.down[:, inputs.start : inputs.stop], pair.up[rows], pair.scale
            )
            for module, (site, section, inputs, rows) in self._places.items()
            if (pair := lora.pairs.get(module))
        ]


def read_lora(folder: Path, weights: WeightMap) -> Lora:
    config = read_config(folder)
    files = [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]
    if not files:
        raise ModelError(f"{folder} has no weights: neither {' nor '.join(ADAPTER_WEIGHTS)}")
    # Not mapped: a trainer may write the file anew at any moment, and that would end this process.
    tensors = NamedTensors(files[:1], {}, mapped=False)
    matrices = [matrix for _, _, matrix in adaptable(weights)]
    shapes = {name: (size, m.inputs) for m in matrices for name, size in m.modules.items()}
    pairs, digest = {}, hashlib.sha256()
    for module, (saved_as, names) in _by_module(tensors, weights, shapes).items():
        (outputs, inputs), rank = shapes[module], config.rank_of(saved_as)
        down, up = (
            _checked(tensors, names, half, shape)
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
        )
        pairs[module] = pair = _Pair(down, up, config.scale_of(saved_as))
        for each in (f"{module} {pair.scale}".encode(), down.data, up.data):
            digest.update(each)
    if not pairs:
        raise ModelError(f"{files[0]} changes no layer of this model")
    last = [
        each
        for _, _, m in adaptable(WeightMap(weights.parts[:1] + weights.parts[-1:]))
        for each in m.modules
    ]
    if any(map(config.surely_targets, last)) and not pairs.keys() & last:
        raise ModelError(
            f"{files[0]} has nothing for {next(filter(config.surely_targets, last))}, so it was"
            " trained for a model with fewer layers; serve it on that"
        )
    return Lora(pairs, digest.digest())


def _by_module(
    tensors: NamedTensors, weights: WeightMap, modules: dict[str, tuple[int, int]]
) -> dict[str, tuple[str, dict[str, str]]]:
    """For each module that is adapted, its name as it was saved, and those of its two halves."""
    found: dict[str, tuple[str, dict[str, str]]] = {}
    for name in sorted(tensors.stored):
        parts = _NAME.fullmatch(name.replace("_orig_mod.", ""))  # which torch.compile adds
        if re.search(weights.unused, name):  # of a vision tower, say
            continue
        saved_as = parts[1] if parts else ""
        renamed = (re.sub(*each, saved_as, count=1) for each in weights.renames.items())
        module = next((each for each in (saved_as, *renamed) if each in modules), None)
        if not parts and "lora_" not in name:
            tensors.refuse(
                name,
                "is a whole weight, and not LoRA; merge the adapter into its model with PEFT, or if"
                " it was not trained, save the adapter with save_embedding_layers=False",
            )
        if not parts or not module:
            tensors.refuse(
                name,
                "is not LoRA on a linear layer of this model's attention or dense MLPs; serve the"
                " adapter on the model that it was trained for, or merge it into that with PEFT",
            )
        if found.setdefault(module, (saved_as, {}))[1].setdefault(parts[2], name) != name:
            tensors.refuse(name, f"is a second one for {brief(module)}; save one adapter alone")
    return found


def _checked(
    tensors: NamedTensors, names: dict[str, str], half: str, shape: tuple[int, int]
) -> Array:
    if half not in names:
        tensors.refuse(*names.values(), f"has no lora_{half} beside it")  # type: ignore[call-arg]
    weights = tensors.float32(names[half])
    if weights.shape != shape:
        tensors.refuse(
            names[half],
            f"has shape {list(weights.shape)}, but this model and {ADAPTER_CONFIG} call for"
            f" {list(shape)}; serve the adapter on the model that it was trained for",
        )
    if not np.isfinite(weights).all():
        tensors.refuse(names[half], "has a weight that is not finite; use an earlier checkpoint")
    return weights
