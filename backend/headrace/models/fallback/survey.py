"""Learns a model's shape, or why it cannot run, from a forward pass with no weights."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import TypeAdapter
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.cache_spec import CacheSpec
from headrace.errors import HeadraceError, ModelError, brief, first_line
from headrace.models.configuration import load_config, runs_own_code
from headrace.models.fallback.hooks import IMPLEMENTATION, AttentionCall, Mask, attending
from headrace.models.shape import Lengths, ModelShape

_TOKENS = 3
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_FEATURES = {
    "softcap": "a soft cap on its attention scores",
    "s_aux": "learned attention sinks",
    "sinks": "learned attention sinks",
    "position_bias": "a position bias in attention",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


class _Unfit(Exception):
    """Completes the sentence "the model ..."."""


def survey(folder: Path, trust_remote_code: bool) -> ModelShape:
    trust_remote_code = runs_own_code(folder, trust_remote_code)
    config = load_config(folder, trust_remote_code)
    try:
        return _shape(config, trust_remote_code)
    except _Unfit as unfit:
        problem = str(unfit)
    except Exception as error:
        problem = f"fails on transformers' attention interface ({first_line(error)})"
    raise ModelError(
        f"the model ({brief(config.model_type)}) {problem}, so Headrace cannot run it right;"
        " docs/models.md lists what runs"
    )


def _shape(config: Any, trust_remote_code: bool) -> ModelShape:
    if config.is_encoder_decoder:
        raise _Unfit("is an encoder-decoder")
    text = config.get_text_config()
    length = _exact_length(text)
    if other := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise _Unfit(f"has {brief(min(other))} layers")
    model = _without_weights(config, trust_remote_code)
    calls: list[AttentionCall] = []

    def note(call: AttentionCall) -> Tensor:
        _check_features(call)
        calls.append(call)
        return torch.empty_like(call.queries, memory_format=torch.contiguous_format)

    ids = torch.ones(1, _TOKENS, dtype=torch.long, device="meta")
    try:
        with attending(note), FlopCounterMode(display=False) as counter:
            output = model(input_ids=ids, attention_mask=ids, position_ids=ids, use_cache=False)
    except _Unfit:
        raise
    except Exception:
        if calls:
            raise
    if torch.ops.aten.convolution in counter.get_flop_counts().get("Global", ()):
        raise _Unfit("has state-space or recurrent layers")
    if not calls:
        raise _Unfit("does not use transformers' attention interface")
    windows = {id(call.mask): call.mask for call in calls}
    windows = {key: _window(mask, length) for key, mask in windows.items()}
    return ModelShape(
        vocab_size=output.logits.shape[-1],
        caches=tuple(
            CacheSpec(c.keys.shape[1], c.keys.shape[2], windows[id(c.mask)]) for c in calls
        ),
        key_work=tuple(2 * call.queries[0].numel() for call in calls),
        token_work=counter.get_total_flops() // (2 * _TOKENS),
        lengths=Lengths(length, length),
        obstacle_to_rolling="runs on transformers' modules",
    )


def _without_weights(config: Any, trust_remote_code: bool) -> Any:
    has_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not has_code:
        raise _Unfit("is not a causal language model")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=trust_remote_code, dtype=torch.float32
        )
    model.set_attn_implementation(IMPLEMENTATION)
    with suppress(ValueError):  # if it has no experts
        model.set_experts_implementation("batched_mm")  # the others look at the values
    return model.eval()


def _exact_length(config: Any) -> int:
    """Past its trained length, a dynamic rotation would depend on the batch's longest sequence."""
    length = getattr(config, "max_position_embeddings", None) or 2048
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope] if "rope_type" in rope else filter(None, rope.values()):
        kind = settings["rope_type"]
        if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
            raise _Unfit(f"has the unknown rope_type {brief(kind)}")
        if kind == "longrope":
            length = min(length, settings["original_max_position_embeddings"])
    return int(length)


def _check_features(call: AttentionCall) -> None:
    for name, feature in _FEATURES.items():
        if call.extras.get(name) is not None:
            raise _Unfit(f"has {feature}")
    if call.values.shape != call.keys.shape:
        raise _Unfit("has values of another size than its keys, as in latent attention")
    if not isinstance(call.mask, Mask):
        raise _Unfit("is not causal, or builds an attention mask of its own")


def _window(mask: Mask, length: int) -> int:
    """Reads the window off the rule that transformers would build the mask from."""
    keys, zero = torch.arange(length), torch.tensor(0)

    def seen_by(query: int) -> Tensor:
        return mask.rule(zero, zero, torch.tensor(query), keys).expand(length)

    window = int(seen_by(length - 1).sum())
    for query in (0, length // 2, length - 2, length - 1):
        if not seen_by(query).equal((keys <= query) & (keys > query - window)):
            raise _Unfit("has attention that is neither causal nor a sliding window")
    return 0 if window == length else window


if __name__ == "__main__":  # for the launcher, which stays free of torch
    try:
        shape = survey(Path(sys.argv[1]), trust_remote_code=sys.argv[2] == "True")
        print("\n" + TypeAdapter(ModelShape).dump_json(shape).decode())
    except HeadraceError as refusal:
        print(refusal)
        sys.exit(1)
