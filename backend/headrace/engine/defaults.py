"""What a model's `generation_config.json` says about requests that are silent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.errors import InvalidRequestError, ModelError
from headrace.hub import read_json, read_optional_json
from headrace.sampling_params import SamplingParams, checked_field

_FIELDS = {
    "max_new_tokens": "max_tokens",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int] = frozenset()
    fields: dict[str, Any] = field(default_factory=dict)

    def pick(self, params: SamplingParams, name: str, otherwise: Any) -> Any:
        """The request's value, else the model's, else `otherwise`."""
        value = getattr(params, name)
        return self.fields.get(name, otherwise) if value is None else value


def read_defaults(folder: Path) -> GenerationDefaults:
    config = read_optional_json(folder / "generation_config.json")
    eos = config.get("eos_token_id")
    if eos is None:
        eos = read_json(folder / "config.json").get("eos_token_id")
    try:
        eos_ids = checked_field(
            "stop_token_ids", [eos] if isinstance(eos, int) else eos, "eos_token_id"
        )
        fields = {
            name: checked_field(name, config[key], key)
            for key, name in _FIELDS.items()
            if config.get(key) is not None
        }
    except InvalidRequestError as error:
        raise ModelError(f"in the generation settings of {folder}, {error}") from error
    if config.get("do_sample") is True:
        fields.setdefault("temperature", 1.0)
    elif config.get("do_sample") is False:
        fields.pop("temperature", None)
    return GenerationDefaults(frozenset(eos_ids), fields)
