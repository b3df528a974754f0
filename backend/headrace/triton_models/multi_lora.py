"""vllm_backend's way to list adapters: a multi_lora.json in a model's version folder."""

import re
from pathlib import Path

from headrace.options import EngineOptions
from headrace.store.hub import read_json


def with_listed_adapters(options: EngineOptions, args: dict[str, str]) -> EngineOptions:
    """The file may be in the engine's folder, or in that of an ensemble that runs on it."""
    own, listed = Path(args["model_repository"]), {}
    as_step = re.compile(rf'model_name\s*:\s*"{re.escape(args["model_name"])}"')
    for file in sorted(own.parent.glob("*/*/multi_lora.json")):
        model = file.parent.parent
        config = model / "config.pbtxt"
        if model == own or (
            config.is_file() and as_step.search(config.read_text(errors="replace"))
        ):
            for name, place in read_json(file).items():
                beside = isinstance(place, str) and place and (file.parent / place).is_dir()
                listed[name] = str(file.parent / place) if beside else place
    if not listed:
        return options
    return options.changed(lora_modules=listed | (options.lora_modules or {}))
