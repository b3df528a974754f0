"""Reads adapter_config.json, and refuses whatever is not plain LoRA. It imports no torch."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from headrace.errors import ModelError, brief
from headrace.store.hub import ADAPTER_CONFIG, read_json

# With any of these set, PEFT computes something else.
_NOT_SUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "training whole modules",
    "trainable_token_indices": "training embeddings",
    "lora_bias": "a bias in the adapter",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "repeating layers",
    "target_parameters": "adapting experts",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
}
# The other ways to begin change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "merge the adapter into its model with PEFT, and serve that"
_Rank = Annotated[int, Field(gt=0)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class LoraConfig(BaseModel):
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], _Rank] = {}
    alpha_pattern: dict[re.Pattern[str], _Alpha] = {}
    target_modules: list[str] | re.Pattern[str] = []
    exclude_modules: Any = None
    layers_to_transform: Any = None

    def rank_of(self, module: str) -> int:
        return int(_matching(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        alpha, rank = _matching(self.alpha_pattern, module, self.lora_alpha), self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def surely_targets(self, module: str) -> bool:
        targets = self.target_modules
        if self.layers_to_transform is not None or self.exclude_modules:
            return False
        if isinstance(targets, re.Pattern):
            return bool(targets.fullmatch(module))
        return any(module.endswith(f".{name}") for name in targets)


def _matching(patterns: dict[re.Pattern[str], Any], module: str, otherwise: float) -> float:
    """As in PEFT, the first pattern that matches the name's last parts."""
    ends = [module, *(module[dot.end() :] for dot in re.finditer(r"\.", module))]
    found = (
        value
        for pattern, value in patterns.items()
        if any(map(pattern.fullmatch, ends[:1] if pattern.pattern[:1] == "^" else ends))
    )
    return float(next(found, otherwise))


def read_config(folder: Path) -> LoraConfig:
    if not (file := folder / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{folder} has no {ADAPTER_CONFIG}; give a folder that PEFT has saved")
    given = {name: value for name, value in read_json(file).items() if value is not None}

    def refusal(name: str, what: str) -> ModelError:
        return ModelError(
            f"{name} is {brief(given[name])} in {file}, but {what} is not supported; {_MERGE}"
        )

    if given.get("peft_type", "LORA") != "LORA":
        raise refusal("peft_type", "anything but LORA")
    if given.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise refusal("task_type", "any task but CAUSAL_LM")
    if given.get("bias", "none") != "none":
        raise refusal("bias", "training biases")
    if given.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise refusal("init_lora_weights", "a start that changes the base model")
    for name, what in _NOT_SUPPORTED.items():
        if given.get(name):
            raise refusal(name, what)
    try:
        return LoraConfig(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(
            f"{problem['loc'][0]} has {brief(problem['input'])} in {file}: {problem['msg']}"
        ) from None
