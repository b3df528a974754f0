"""The adapters that requests may name. One that is registered takes no memory until it is used."""

import itertools
import logging
import threading
from dataclasses import dataclass
from pathlib import Path

from headrace import request_limits
from headrace.errors import (
    MODEL_NOT_FOUND,
    InvalidRequestError,
    ModelError,
    about_the_adapter,
    bad_field,
    brief,
    did_you_mean,
)
from headrace.ops.adapters import Capacity
from headrace.options import EngineOptions
from headrace.store import hub
from headrace.weights.lora.reading import Lora, read_lora
from headrace.weights.spec import WeightMap

_log = logging.getLogger(__name__)
# A GPU sets memory aside for its slots. With this, most adapters that come later fit.
_USUAL_RANK = 64


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    # No other weights ever get it, so that their cache blocks stay apart.
    id: int
    folder: Path
    declared: WeightMap
    rank: int
    digest: bytes

    def read(self) -> Lora:
        with about_the_adapter(self.name):
            if (lora := read_lora(self.folder, self.declared)).digest != self.digest:
                raise ModelError("its files have changed since it was loaded; load it again")
        return lora


class AdapterRegistry:
    """Any thread may use it. A request keeps the adapter that it began with."""

    def __init__(self, options: EngineOptions, declared: WeightMap | None, on_gpu: bool) -> None:
        self._declared, self._most_rank = declared, options.max_lora_rank
        self._is_enabled = options.takes_adapters
        self._runtime_folder = options.runtime_lora_dir and hub.existing_folder(
            "runtime_lora_dir", options.runtime_lora_dir
        )
        self._adapters: dict[str, Adapter] = {}
        self._ids, self._lock = itertools.count(1), threading.Lock()
        for name, place in (options.lora_modules or {}).items():
            self.add(name, place)
        slots, rank = options.max_loras, max((a.rank for a in self._adapters.values()), default=0)
        if options.runtime_lora_dir or options.enable_lora:
            rank = max(rank, _USUAL_RANK)
        else:
            slots = min(slots, len(self._adapters))
        self.capacity = Capacity(slots, self._most_rank or rank) if self._is_enabled else None
        if on_gpu:
            self._most_rank = self._most_rank or rank

    def listing(self) -> list[str]:
        return list(self._adapters)

    def named(self, name: str, field: str = "lora_name") -> Adapter:
        if adapter := self._adapters.get(name):
            return adapter
        names = self.listing()
        hint = did_you_mean(name, names, cutoff=0.8) or f"use one of {brief(names)}"
        raise InvalidRequestError(
            f"{field} is {brief(name)}, but there is no such adapter;"
            f" {hint if names else 'add one with --lora-modules'}",
            field,
            MODEL_NOT_FOUND,
        )

    def add(self, name: str, place: str, replaces: bool = True) -> Adapter:
        """`place` is a folder or a hub id."""
        if not self._is_enabled or not self._declared:
            raise InvalidRequestError("this engine takes no adapters; pass enable_lora=True")
        with about_the_adapter(name):
            lora = read_lora(folder := hub.fetch_adapter(place), self._declared)
            if self._most_rank and lora.rank > self._most_rank:
                raise ModelError(
                    f"it has rank {lora.rank}, but max_lora_rank is {self._most_rank}; raise that"
                )
        with self._lock:
            if name in self._adapters and not replaces:
                raise bad_field("lora_name", name, "a new name, unless load_inplace is true")
            count = len(self._adapters.keys() | {name})
            request_limits.ADAPTERS.check("the server", count, "unload some")
            adapter = Adapter(name, next(self._ids), folder, self._declared, lora.rank, lora.digest)
            self._adapters = self._adapters | {name: adapter}
        _log.info("Adapter %s: rank %d, on %d matrices", brief(name), lora.rank, len(lora.pairs))
        return adapter

    def load(self, name: str, path: str, replaces: bool) -> None:
        """For a client, which may name only what is in the operator's folder."""
        allowed = self._allowed_folder()
        try:
            folder = (allowed / path).resolve()
            files = [
                (folder / each).resolve() for each in (hub.ADAPTER_CONFIG, *hub.ADAPTER_WEIGHTS)
            ]
            is_inside = all(each.is_relative_to(allowed) for each in (folder, *files))
            is_found = is_inside and folder.is_dir()
        except (OSError, ValueError, RuntimeError):
            is_found = False
        if not is_found:
            raise bad_field("lora_path", path, "a folder within the server's --runtime-lora-dir")
        try:
            self.add(name, str(folder), replaces)
        except ModelError as error:
            raise InvalidRequestError(str(error), "lora_path") from None

    def unload(self, name: str) -> None:
        self._allowed_folder()
        with self._lock:
            gone = self.named(name)
            self._adapters = {n: each for n, each in self._adapters.items() if each is not gone}

    def _allowed_folder(self) -> Path:
        if not self._runtime_folder:
            raise InvalidRequestError(
                "this server's adapters cannot be changed; start it with --runtime-lora-dir FOLDER"
            )
        return self._runtime_folder
