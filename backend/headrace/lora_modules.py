"""The ways in which adapters are named: in the option `lora_modules`, and by a Python caller."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.errors import bad_field
from headrace.validation import checked_text

_LONGEST_NAME = 256
_WANTED = "NAME=PATH, with a folder or a hub id"


@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM. A path that is new for the name, or a new id, loads the adapter anew."""

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    load_inplace: bool = False


def checked_name(field: str, name: Any) -> str:
    if not (0 < len(checked_text(field, name)) <= _LONGEST_NAME and name.isprintable()):
        raise bad_field(field, name, f"from 1 to {_LONGEST_NAME} printable characters")
    return str(name)


def checked_modules(field: str, given: Any, from_text: bool = False) -> dict[str, str] | None:
    """Takes a mapping or its JSON, or items of NAME=PATH as a list or with spaces between."""
    try:
        if isinstance(given, str):
            given = json.loads(given) if given.lstrip().startswith("{") else shlex.split(given)
        pairs = given.items() if isinstance(given, Mapping) else map(_pair, given)
        listed = [(name, os.fspath(place)) for name, place in pairs]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise bad_field(field, given, _WANTED) from None
    modules: dict[str, str] = {}
    for name, place in listed:
        if not place:
            raise bad_field(field, f"{name}=", _WANTED)
        if modules.setdefault(checked_name(f"a name in {field}", name), place) != place:
            raise bad_field(f"a name in {field}", name, "given to one adapter only")
    return modules or None


def _pair(item: str) -> tuple[str, str]:
    if item.startswith("{"):  # vLLM's other form
        fields = json.loads(item)
        return fields["name"], fields["path"]
    name, place = item.split("=", 1)
    return name, place
