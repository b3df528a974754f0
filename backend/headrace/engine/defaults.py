"""What a model's `generation_config.json` says about requests that are silent.

Such a request gets what transformers' `generate` does with that file.
"""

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
# transformers' own, for a file that samples and is silent on them.
_SAMPLING = {"temperature": 1.0, "top_k": 50}


@dataclass(frozen=True)
class GenerationDefaults:
    eos_token_ids: frozenset[int] = frozenset()
    fields: dict[str, Any] = field(default_factory=dict)

    def pick(self, params: SamplingParams, name: str, otherwise: Any) -> Any:
        """The request's value, else the model's, else `otherwise`."""
        value = getattr(params, name)
        return self.fields.get(name, otherwise) if value is None else value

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
            for key, name in _FIELDS.items()
            if config.get(key) is not None
        }
    except InvalidRequestError as error:
        raise ModelError(f"in the generation settings of {folder}, {error}") from error
    if config.get("do_sample"):
        fields = _SAMPLING | fields
    else:
        fields.pop("temperature", None)
    also = () if tokenizer_eos is None else (tokenizer_eos,)
    return GenerationDefaults(frozenset((*eos_ids, *also)), fields)
