"""The config.json that a GGUF file's metadata stands for."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from headrace.errors import ModelError, brief
from headrace.store.gguf.header import Metadata, TensorInfo

Config = dict[str, Any]
_INTERLEAVED = ("llama", "granite", "granitemoe", "internlm2", "smollm3")
_ROPE_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


class _Model:
    """Its keys come without the architecture's name."""

    def __init__(self, metadata: Metadata, entries: Mapping[str, TensorInfo]) -> None:
        self._metadata, self.entries = metadata, entries
        self.architecture = str(metadata.get("general.architecture"))

    def __getitem__(self, key: str) -> Any:
        return self._metadata[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}", default)

    @property
    def head_dim(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return int(self.get("attention.key_length", usual))

    def has_bias(self, module: str) -> bool:
        return f"blk.0.{module}.bias" in self.entries

    def floats(self, name: str) -> list[float] | None:
        entry = self.entries.get(f"{name}.weight")
        return None if entry is None else list(entry.mapped().view(np.float32).tolist())


def interleaved_head_dim(metadata: Metadata) -> int:
    """0 unless the queries and keys are stored to rotate neighbours."""
    model = _Model(metadata, {})
    return model.head_dim if model.architecture in _INTERLEAVED else 0


def config_of(metadata: Metadata, entries: Mapping[str, TensorInfo]) -> Config:
    """A key that is missing raises KeyError."""
    model = _Model(metadata, entries)
    if metadata.get("general.type", "model") != "model":
        raise ModelError(f"it holds {brief(metadata['general.type'])}; give a model's file")
    if model.architecture not in _ARCHITECTURES:
        raise ModelError(
            f"its architecture is {brief(model.architecture)}; give the model in the Hugging Face"
            f" format, or a file of {', '.join(_ARCHITECTURES)}"
        )
    if model.get("pooling_type") or not model.get("attention.causal", True):
        raise ModelError("it is a model for embeddings; give one that generates text")
    types = {entry.type for entry in entries.values()}
    dtype = "float32" if types == {"F32"} else "float16" if types == {"F32", "F16"} else "bfloat16"
    return {
        "model_type": model.architecture,
        "dtype": dtype,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **_ARCHITECTURES[model.architecture](model),
    }


def _rope(model: _Model, theta: float = 10_000.0) -> Config:
    kind = model.get("rope.scaling.type", "linear" if model.get("rope.scaling.factor") else "none")
    rope = {name: model.get(f"rope.scaling.{key}") for name, key in _ROPE_KEYS.items()}
    rope = {name: value for name, value in rope.items() if value is not None}
    long = model.floats("rope_factors_long") or model.floats("rope_freqs")
    if long:  # Llama 3's scaling is stored as such divisors too
        length = model.get("rope.scaling.original_context_length", model["context_length"])
        rope = {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": model.floats("rope_factors_short") or long,
            "original_max_position_embeddings": length,
            "factor": model["context_length"] / length,
            "attention_factor": model.get("rope.scaling.attn_factor", 1.0),
        }
    elif (amplitude := model.get("rope.scaling.attn_factor", 1)) != 1:
        raise ModelError(
            f"its rope.scaling.attn_factor is {amplitude}; give it in the Hugging Face format"
        )
    else:
        rope = {"rope_type": "default"} if kind == "none" else rope | {"rope_type": kind}
    if (rotated := model.get("rope.dimension_count", model.head_dim)) != model.head_dim:
        rope["partial_rotary_factor"] = rotated / model.head_dim
    return rope | {"rope_theta": model.get("rope.freq_base", theta)}


def _decoder(model: _Model) -> Config:
    heads = model["attention.head_count"]
    return {
        "hidden_size": model["embedding_length"],
        "intermediate_size": model["feed_forward_length"],
        "num_hidden_layers": model["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("attention.head_count_kv", heads),
        "head_dim": model.head_dim,
        "max_position_embeddings": model["context_length"],
        "rope_parameters": _rope(model),
    }


def _plain(model: _Model) -> Config:
    biases = {"attention_bias": model.has_bias("attn_q"), "mlp_bias": model.has_bias("ffn_up")}
    return _decoder(model) | biases | {"rms_norm_eps": model["attention.layer_norm_rms_epsilon"]}


def _experts(model: _Model, count: str) -> Config:
    return {count: model["expert_count"], "num_experts_per_tok": model["expert_used_count"]}


def _llama(model: _Model) -> Config:
    """Mistral and Mixtral are stored as this too, and InternLM2 as its equal."""
    if model.get("expert_count"):
        return _plain(model) | _experts(model, "num_local_experts") | {"model_type": "mixtral"}
    return _plain(model) | {"model_type": "llama"}


def _smollm3(model: _Model) -> Config:
    usual = [(index + 1) % 4 != 0 for index in range(model["block_count"])]
    return _plain(model) | {
        "no_rope_layers": list(map(int, model.get("attention.rope_pattern", usual)))
    }


def _granite(model: _Model) -> Config:
    if not model.get("rope.scaling.finetuned", True):
        raise ModelError("it is a Granite with no rotation; give it in the Hugging Face format")
    config = _plain(model) | {
        "attention_multiplier": model.get("attention.scale") or model.head_dim**-0.5,
        "embedding_multiplier": model.get("embedding_scale") or 1.0,
        "residual_multiplier": model.get("residual_scale") or 1.0,
        "logits_scaling": model["logit_scale"],
    }
    return config | (_experts(model, "num_local_experts") if model.get("expert_count") else {})


def _qwen_moe(model: _Model) -> Config:
    shared = model.entries.get("blk.0.ffn_up_shexp.weight")
    return {
        **_plain(model),
        **_experts(model, "num_experts"),
        "model_type": model.architecture.replace("moe", "_moe"),
        "moe_intermediate_size": model.entries["blk.0.ffn_down_exps.weight"].shape[-1],
        "shared_expert_intermediate_size": shared.shape[0] if shared else 0,
        "norm_topk_prob": model.architecture == "qwen3moe",
    }


def _phi3(model: _Model) -> Config:
    length = model.get("rope.scaling.original_context_length", model["context_length"])
    window = model.get("attention.sliding_window") or None
    return _plain(model) | {"sliding_window": window, "original_max_position_embeddings": length}


def _gemma3(model: _Model) -> Config:
    config, window, layers = (
        _plain(model),
        model.get("attention.sliding_window"),
        model["block_count"],
    )
    slides = model.get("attention.sliding_window_pattern", 6) if window else 1
    if isinstance(slides, int):
        slides = [(index + 1) % slides != 0 for index in range(layers)]
    local = {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", 10_000.0)}
    # The file does not say so, but the 27B model scales its scores by its width.
    scalar = (
        config["hidden_size"] // config["num_attention_heads"] if layers == 62 else model.head_dim
    )
    return config | {
        "model_type": "gemma3_text",
        "sliding_window": window or model["context_length"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "rope_parameters": {"full_attention": _rope(model, 1e6), "sliding_attention": local},
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": model.get("final_logit_softcapping") or None,
    }


def _starcoder2(model: _Model) -> Config:
    eps = model["attention.layer_norm_epsilon"]
    return _decoder(model) | {"norm_epsilon": eps, "use_bias": model.has_bias("attn_q")}


def _gpt2(model: _Model) -> Config:
    return {
        "n_embd": model["embedding_length"],
        "n_inner": model.entries["blk.0.ffn_up.weight"].shape[0],
        "n_layer": model["block_count"],
        "n_head": model["attention.head_count"],
        "n_positions": model.entries["position_embd.weight"].shape[0],
        "layer_norm_epsilon": model["attention.layer_norm_epsilon"],
    }


_ARCHITECTURES: dict[str, Callable[[_Model], Config]] = {
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "internlm2": _llama,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _plain,
    "qwen2moe": _qwen_moe,
    "qwen3": _plain,
    "qwen3moe": _qwen_moe,
    "smollm3": _smollm3,
    "starcoder2": _starcoder2,
}
