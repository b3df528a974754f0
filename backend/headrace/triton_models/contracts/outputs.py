"""The output arrays of a response, in each of the two contracts."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from headrace.text.tokenizer import Tokenizer
from headrace.triton_models.contracts.tensors import LLMAPI, PADDING, VLLM, Arrays
from headrace.triton_models.transport.relay import Delta, Opening, RankedTokens


def grouped(opening: Opening, parts: list[Delta]) -> list[list[Delta]]:
    """In a stream one response a sequence, else one for them all."""
    return [[part] for part in parts] if opening.stream or not parts else [parts]


_TOKEN_OUTPUTS: dict[str, Callable[[Opening, Sequence[Delta]], Any]] = {
    "finish_reason": lambda _, parts: _strings(part.finish_reason for part in parts),
    "output_ids": lambda _, parts: _padded([part.token_ids for part in parts], PADDING, np.int32),
    "output_log_probs": lambda _, parts: _padded(
        [_chosen(p.rankings) for p in parts], 0, np.float32
    ),
    "cum_log_probs": lambda _, parts: _row([part.cumulative_logprob for part in parts], np.float32),
    "prompt_log_probs": lambda _, parts: _row(_chosen(parts[0].prompt_rankings or ()), np.float32),
    "num_input_tokens": lambda opening, _: _row([opening.prompt_tokens], np.int32),
    "num_output_tokens": lambda _, parts: _row([len(part.token_ids) for part in parts], np.int32),
    "sequence_index": lambda _, parts: _row([part.index for part in parts], np.int32),
}


def token_arrays(opening: Opening, parts: Sequence[Delta], wanted: Collection[str]) -> Arrays:
    arrays = {name: make(opening, parts) for name, make in _TOKEN_OUTPUTS.items() if name in wanted}
    if opening.batch_index is not None:
        arrays["batch_index"] = np.full((1, len(parts)), opening.batch_index, np.int32)
    if parts[0].finish_reason and parts[0].index == 0 and "num_cached_tokens" in opening.extras:
        arrays["num_cached_tokens"] = np.array([[opening.cached_tokens]], np.int32)
    return arrays


def text_arrays(
    opening: Opening,
    parts: Sequence[Delta],
    texts: Mapping[int, str],
    thoughts: Mapping[int, str],
    tokenizer: Tokenizer,
) -> Arrays:
    arrays = {"text_output": _strings(texts[part.index] for part in parts)}
    if "reasoning_output" in opening.extras:
        arrays["reasoning_output"] = _strings(thoughts[part.index] for part in parts)
    if "top_log_probs" in opening.extras:
        arrays["top_log_probs"] = _strings(_described(part.rankings, tokenizer) for part in parts)
    prompt = parts[0].prompt_rankings
    if prompt is not None and "prompt_top_log_probs" in opening.extras:
        # Nothing predicts the first token.
        rankings = [[(opening.first_token, "null", "null")], *prompt]
        arrays["prompt_top_log_probs"] = _strings([_described(rankings, tokenizer)])
    return arrays


def vllm_arrays(
    opening: Opening, parts: Sequence[Delta], texts: Mapping[int, str], tokenizer: Tokenizer
) -> Arrays:
    """`parts` has every sequence, since this contract tells them apart by their place."""
    arrays = _by_place(parts, texts) | {
        "num_input_tokens": np.array([opening.prompt_tokens], np.uint32),
        "num_output_tokens": np.array([len(part.token_ids) for part in parts], np.uint32),
    }
    if "logprobs" in opening.extras:
        arrays["logprobs"] = _strings(_by_id(part.rankings, tokenizer) for part in parts)
    return {VLLM.prefix + name: arrays[name] for name in ("text_output", *opening.extras)}


def llmapi_arrays(opening: Opening, part: Delta, text: str) -> Arrays:
    reason = part.stopped_by if isinstance(part.stopped_by, str) else "None"
    arrays = _by_place([part], {part.index: text}) | {"stop_reason": _strings([reason])}
    return {LLMAPI.prefix + name: arrays[name] for name in ("text_output", *opening.extras)}


def _by_place(parts: Sequence[Delta], texts: Mapping[int, str]) -> Arrays:
    reasons = {"": "None", "capacity": "length"}
    return {
        "text_output": _strings(texts.get(part.index, "") for part in parts),
        "finish_reason": _strings(reasons.get(p.finish_reason, p.finish_reason) for p in parts),
        "cumulative_logprob": np.array([part.cumulative_logprob for part in parts], np.float32),
    }


def _described(rankings: Iterable[Iterable[tuple[int, Any, Any]]], tokenizer: Tokenizer) -> str:
    """Put together from cached pieces, since every stream waits while this runs."""

    def entries(ranking: Iterable[tuple[int, Any, Any]]) -> str:
        return ", ".join(
            f'{{"id": {token}, "logprob": {logprob}, "rank": {rank}, {_about(token, tokenizer)}'
            for token, logprob, rank in ranking
        )

    return "[" + ", ".join(f"[{entries(ranking)}]" for ranking in rankings) + "]"


@cache
def _about(token: int, tokenizer: Tokenizer) -> str:
    """The end of a token's JSON object."""
    raw = tokenizer.token_bytes(token)
    fields: dict[str, Any] = {"text": raw.decode(errors="replace"), "bytes": list(raw)}
    if token in tokenizer.special_tokens:
        fields["special"] = True
    return json.dumps(fields)[1:]


def _by_id(rankings: Iterable[RankedTokens], tokenizer: Tokenizer) -> str:
    def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
        text = tokenizer.token_bytes(token).decode(errors="replace")
        return {"logprob": logprob, "rank": rank, "decoded_token": text}

    return json.dumps([{each[0]: entry(*each) for each in ranking} for ranking in rankings])


def _chosen(rankings: Iterable[RankedTokens]) -> list[float]:
    return [ranking[0][1] for ranking in rankings]


def _strings(texts: Iterable[str]) -> Any:
    return np.array([text.encode() for text in texts], dtype=object)


def _row(values: list[Any], dtype: type) -> Any:
    return np.array([values], dtype)


def _padded(rows: list[list[Any]], padding: int, dtype: type) -> Any:
    width = max(map(len, rows))
    return np.array([[row + [padding] * (width - len(row)) for row in rows]], dtype)
