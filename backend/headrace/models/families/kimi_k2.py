"""Kimi K2 is DeepSeek V3 under a type that transformers does not know."""

from typing import Any

from headrace.models.families.deepseek_v3 import describe

__all__ = ["describe", "read_config"]


def read_config(raw: dict[str, Any]) -> Any:
    from transformers import DeepseekV3Config

    return DeepseekV3Config.from_dict(raw | {"model_type": "deepseek_v3"})
