"""Tells the gateway about a prompt or the model, with no step of the engine."""

import json
from collections.abc import Sequence
from typing import Any

from headrace import request_limits
from headrace.engine.input_processor import InputProcessor, checked_token_ids
from headrace.errors import about
from headrace.triton_models.contracts.hints import Query


def answer_query(query: Query, prompt: Sequence[int], processor: InputProcessor) -> str:
    answer: dict[str, Any] = {
        "count": len(prompt),
        "max_model_len": processor.limits.sequence_tokens,
    }
    if query == "limits":
        adapters = processor.adapters
        return json.dumps(answer | {"adapters": adapters.listing() if adapters.capacity else None})
    if query == "count":
        return json.dumps(answer)
    backend = processor.text_for("tokenizing").backend
    request_limits.TOKENIZED.check("the prompt", len(prompt), "send it in parts")
    if query == "text":
        with about("input_ids"):
            size = max(processor.vocab_size, backend.get_vocab_size())
            ids = checked_token_ids("input_ids", prompt, size).tolist()
        # The batch call releases the GIL.
        return json.dumps({"prompt": backend.decode_batch([ids], skip_special_tokens=False)[0]})
    names = [backend.id_to_token(token) for token in prompt] if query == "token_strs" else None
    return json.dumps(answer | {"tokens": list(prompt), "token_strs": names})
