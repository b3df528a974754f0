"""How TensorRT-LLM's contracts pick a LoRA adapter."""

from collections.abc import Collection, Mapping
from typing import Any

from headrace.errors import InvalidRequestError, bad_field

SENT_WEIGHTS = ("lora_weights", "lora_config")


def refuse_weights(names: Collection[str]) -> None:
    for name in filter(names.__contains__, SENT_WEIGHTS):
        raise InvalidRequestError(
            f"{name} is not taken; start the server with --lora-modules 7=PATH, for an adapter"
            " that PEFT has saved, and send only that number as lora_task_id",
            name,
        )


def adapter_name(inputs: Mapping[str, Any]) -> str:
    """Empty for the base model."""
    name, number = inputs.get("lora_name", ""), inputs.get("lora_task_id")
    if number is not None and name not in ("", str(number)):
        raise bad_field("lora_task_id", number, "left out, since lora_name is given")
    return str(name if number is None else number)
