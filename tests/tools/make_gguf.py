"""Writes tests/fixtures/gguf with llama.cpp's own converter and quantizer.

    .venv/bin/python -m tests.tools.make_gguf LLAMA_CPP_SOURCE

`llama-quantize` must be on PATH. Beside each file go the logits that transformers gives for the
weights in it.
"""

import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers

from tests.support import checkpoints as tiny
from tests.support.quantized import FIXTURES, save_expected

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 1,
    "dtype": torch.float32,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128}
GEMMA = {"num_hidden_layers": 6, "sliding_window": 9, "query_pre_attn_scalar": 8}
GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 3, "num_experts_per_tok": 2}


def of_type(model_type, **settings):
    return lambda folder: tiny.tiny_model(folder, model_type, **SIZES | settings)


FAMILIES = {
    "llama3": of_type("llama", rope_parameters=LLAMA3, attention_bias=True),
    "mixtral": of_type("mixtral", num_local_experts=3),
    "qwen2": of_type("qwen2", rope_parameters=YARN),
    "qwen3": of_type("qwen3", head_dim=16, tie_word_embeddings=True),
    "qwen2_moe": of_type("qwen2_moe", **EXPERTS, shared_expert_intermediate_size=64),
    "qwen3_moe": of_type("qwen3_moe", **EXPERTS, norm_topk_prob=True),
    "gemma3": of_type("gemma3_text", **GEMMA),
    "smollm3": of_type("smollm3", num_hidden_layers=4),
    "starcoder2": of_type("starcoder2"),
    "granite": lambda folder: tiny.tiny_granite(folder, **SIZES),
    "granite_moe": lambda folder: tiny.tiny_granite_moe(folder, **SIZES),
    "phi4": lambda folder: tiny.tiny_phi4(folder, **SIZES | {"hidden_size": 64, "head_dim": 16}),
    "gpt2": lambda folder: tiny.tiny_gpt2(folder, vocab_size=64, n_embd=32, n_head=2, n_ctx=512),
}
# One file with every type, by the ends of its tensors' names.
MIXED = {
    "0.attn_q": "q4_k",
    "0.attn_k": "q4_k",
    "0.attn_v": "q6_k",
    "0.attn_output": "q2_k",
    "0.ffn_gate": "q3_k",
    "0.ffn_up": "q5_k",
    "0.ffn_down": "iq4_xs",
    "1.attn_q": "q4_0",
    "1.attn_k": "q8_0",
    "1.attn_v": "bf16",
    "1.attn_output": "q4_1",
    "1.ffn_gate": "q5_0",
    "1.ffn_up": "q5_1",
    "1.ffn_down": "iq4_nl",
}
TEXT = "The mill's wheel turns twelve times a minute, and the race brings water to the wheel."


def convert(folder, file, kind, vocabulary=False):
    import gguf
    from conversion import get_model_class

    model = get_model_class(transformers.AutoConfig.from_pretrained(folder).architectures[0])
    converter = model(folder, gguf.LlamaFileType[kind], file, eager=True, model_name=file.stem)
    if not vocabulary:  # it knows tokenizers only by the checksums of published ones
        converter.set_vocab = converter._set_vocab_none
    converter.write()


def family(write, folder, file):
    """Its weights are rounded to Q8_0 first, so that the file holds exactly the same."""
    import gguf

    model, kind = tiny.oracle(write(folder)), gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            rows = weight.data.T if ".h." in name else weight.data
            rounded = gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind)
            rows.copy_(torch.from_numpy(rounded))
    model.save_pretrained(folder)
    # Gemma's converter counts its tokens.
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": [*range(64)]}, "added_tokens": []})
    )
    convert(folder, file, "MOSTLY_Q8_0")
    save_expected(model, file.with_suffix(".npy"))


def mixed(folder, file):
    import gguf

    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 320}
    tiny.tiny_llama(folder, **SIZES | sizes | {"num_hidden_layers": 2, "tie_word_embeddings": True})
    tiny.edit_tensors(folder, lambda all: {n: t / (1 + 2 * (t.ndim > 1)) for n, t in all.items()})
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["<end>", "<user>", "<assistant>"],
        minloglevel=2,
    )
    for place in (folder / "tokenizer.model", file.with_suffix(".model")):
        place.write_bytes(trained.getvalue())
    (folder / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    tiny.edit_json(folder / "config.json", eos_token_id=2, bos_token_id=1)
    convert(folder, floats := folder / "floats.gguf", "ALL_F32", vocabulary=True)
    types = [word for n, kind in MIXED.items() for word in ("--tensor-type", f"{n}.weight={kind}")]
    subprocess.run(["llama-quantize", *types, floats, file, "Q4_K_M"], check=True)
    model, names = tiny.oracle(folder), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    stored = {each.name: each for each in gguf.GGUFReader(file).tensors}
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        rows = np.array(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            rows = rows.reshape(-1, 32, 2, 256).swapaxes(1, 2)
        weight.data = torch.from_numpy(rows.reshape(weight.shape))
    save_expected(model, file.with_suffix(".npy"))
    parts = ["--split", "--split-max-tensors", "6", target_of("qwen3"), file.parent / "split"]
    subprocess.run(["llama-gguf-split", *parts], check=True)


def target_of(name):
    return FIXTURES / "gguf" / f"{name}.gguf"


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    shutil.rmtree(FIXTURES / "gguf", ignore_errors=True)
    (FIXTURES / "gguf").mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for name, write in FAMILIES.items():
            family(write, Path(scratch, name), target_of(name))
        mixed(Path(scratch, "mixed"), target_of("mixed"))
