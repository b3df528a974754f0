"""What a model's `generation_config.json` says about requests that are silent.

Such a request gets what transformers' `generate` does with that file.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.errors import InvalidRequestError, ModelError
from headrace.sampling_params import MODEL_FIELDS, SamplingParams, checked_field
from headrace.store.hub import read_json, read_optional_json

_THEIR_NAMES = {"max_tokens": "max_new_tokens"}
# transformers' own, for a file that samples and is silent on them.
_SAMPLING = {"temperature": 1.0, "top_k": 50}


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int] = frozenset()
    fields: dict[str, Any] = field(default_factory=dict)

    def filled_in(self, params: SamplingParams) -> dict[str, Any]:
        """Every field: the request's value, else the model's, else the declared one."""
        defaults = MODEL_FIELDS | self.fields
        return {name: defaults.get(name) if v is None else v for name, v in vars(params).items()}

    def __str__(self) -> str:
        settings = ", ".join(f"{name} {value}" for name, value in self.fields.items())
        kind = "sampling" if self.fields.get("temperature") else "greedy decoding"
        return f"{kind}{settings and ' with '}{settings}; end tokens {sorted(self.eos_token_ids)}"


def read_defaults(folder: Path, tokenizer_eos: int | None = None) -> GenerationDefaults:
    """A fine-tune may have changed its end token in the tokenizer alone, so that one counts too."""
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
            for name in MODEL_FIELDS
            if config.get(key := _THEIR_NAMES.get(name, name)) is not None
        }
    except InvalidRequestError as error:
        raise ModelError(f"in the generation settings of {folder}, {error}") from error
    if config.get("do_sample"):
        fields = _SAMPLING | fields
    else:
        fields.pop("temperature", None)
    also = () if tokenizer_eos is None else (tokenizer_eos,)
    return GenerationDefaults(frozenset((*eos_ids, *also)), fields)
