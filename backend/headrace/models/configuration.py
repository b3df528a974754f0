"""Reads config.json through transformers, which knows each family's defaults and old spellings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, ModelError, brief, first_line
from headrace.store.hub import read_json


@contextmanager
def understanding(folder: Path) -> Iterator[None]:
    """Blames the configuration for whatever goes wrong while it is interpreted."""
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:
        # transformers' validation puts the field on one line and the reason on the next.
        reason = first_line(error.__cause__ or error)
        raise ModelError(f"cannot use {folder / 'config.json'}: {reason}") from error


def counted(config: Any, name: str, least: int = 1, most: int = 2**30) -> int:
    """A field that transformers would let be null, or any number."""
    value = getattr(config, name)
    if not isinstance(value, int) or not least <= value <= most:
        wanted = f"at least {least}" if most == 2**30 else f"from {least} to {most}"
        raise ModelError(f"{name} is {brief(value)} in config.json; it must be {wanted}")
    return value


def runs_own_code(folder: Path, trusted: bool) -> bool:
    """Only if transformers lacks the model: a checkpoint's copy is often too old for it."""
    from transformers import CONFIG_MAPPING  # slow to import

    return trusted and read_json(folder / "config.json")["model_type"] not in CONFIG_MAPPING


def load_config(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig  # slow to import

    raw = read_json(folder / "config.json")
    kind, has_code = brief(raw["model_type"]), "AutoConfig" in (raw.get("auto_map") or {})
    if raw["model_type"] not in CONFIG_MAPPING:
        if not has_code:
            raise ModelError(
                f"the model's type is {kind}, which neither Headrace nor this transformers knows;"
                " a newer transformers may"
            )
        if not trust_remote_code:
            raise ModelError(
                f"the model's type is {kind}, which needs the code that comes with it;"
                " read that, and then pass --trust-remote-code"
            )
    with understanding(folder):
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
