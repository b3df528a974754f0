"""Files that llama.cpp's converter and quantizer have written."""

import json
import logging
import shutil
import struct

import gguf
import numpy as np
import pytest
import sentencepiece

from headrace import LLM, ExportError, InvalidOptionError, ModelError, SamplingParams
from headrace.engine.defaults import read_defaults
from headrace.engine.export import export_model
from headrace.store.gguf.header import TYPES, read_model
from headrace.store.source import Source
from headrace.text.tokenizer import Tokenizer
from headrace.weights.formats.method import Module
from headrace.weights.tensors import NamedTensors
from tests.support.checkpoints import GPT2, SMOLLM
from tests.support.quantized import GGUFS, PROMPT, error_of, expected, kept_logits

MIXED, PARTS = GGUFS["mixed"], sorted(GGUFS["mixed"].parent.glob("split-*.gguf"))
TEXTS = ["The mill's  wheel turns\n12345 times: 水車 🌊", "  it's\t\n\n a1b22 é I'LL ", "race"]


def rewritten(source, file, keys=None, tensors=None):
    """With some keys or tensors changed. None removes one."""
    reader = gguf.GGUFReader(source)
    fields = {n: f.contents() for n, f in reader.fields.items() if not n.startswith("GGUF.")}
    fields |= keys or {}
    writer = gguf.GGUFWriter(file, fields.pop("general.architecture"))
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    stored = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.parametrize("name", GGUFS)
def test_logits_are_those_of_the_weights_in_the_file(name, caplog):
    with caplog.at_level(logging.WARNING, "headrace"):
        assert error_of(kept_logits(GGUFS[name], dtype="float32"), expected(GGUFS[name])) < 1e-5
    assert not caplog.text
    assert error_of(kept_logits(GGUFS[name]), expected(GGUFS[name])) < 0.05


def test_every_type_is_read_to_the_same_bits_as_by_llama_cpp():
    tensors, seen = NamedTensors([MIXED], {}), {"F16"}
    tensors.files._head_dim = 0  # as they are stored
    for stored in gguf.GGUFReader(MIXED).tensors:
        wanted = gguf.dequantize(stored.data, stored.tensor_type)
        module = Module(tensors, stored.name.removesuffix(".weight"), *(*wanted.shape, 1)[:2])
        if tensors.files.kinds(module):
            read = tensors.files.read(module).floats(np.arange(len(wanted)))
        else:
            read = tensors.float32(stored.name)
        assert np.array_equal(read, wanted), stored.tensor_type.name
        seen.add(stored.tensor_type.name)
    assert seen == TYPES.keys()


def test_a_request_has_the_same_bits_alone_and_in_a_batch():
    params = SamplingParams(max_tokens=8, logprobs=3, ignore_eos=True)
    llm = LLM(MIXED, enable_prefix_caching=False, max_num_batched_tokens=23)
    together = llm.generate([PROMPT[:length] for length in (40, 3, 17, 9, 30)], params)
    assert llm.generate([PROMPT[:17]], params) == together[2:3]


def test_a_file_of_floats_may_be_quantized_and_no_other(tmp_path):
    tensors = {
        each.name: (gguf.dequantize(each.data, each.tensor_type).astype(np.float16), None)
        for each in gguf.GGUFReader(GGUFS["granite"]).tensors
        if each.data.ndim > 1
    }
    halves, wanted = (
        rewritten(GGUFS["granite"], tmp_path / "f16.gguf", {}, tensors),
        expected(GGUFS["granite"]),
    )
    assert error_of(kept_logits(halves), wanted) < 2e-3
    assert 2e-3 < error_of(kept_logits(halves, quantization="int8"), wanted) < 0.05
    with pytest.raises(InvalidOptionError, match="quantized already"):
        LLM(MIXED, quantization="int4")
    with pytest.raises(ExportError, match="opens with no network already"):
        export_model(Source.named(MIXED), tmp_path / "export")


def test_a_split_model_opens_from_any_part_and_names_one_that_is_missing(tmp_path):
    assert len(PARTS) > 2
    for part in (PARTS[0], PARTS[-1]):
        assert kept_logits(part).equal(kept_logits(GGUFS["qwen3"]))
    for part in PARTS[:-1]:
        shutil.copy(part, tmp_path)
    with pytest.raises(ModelError, match=f"lacks {PARTS[-1].name}"):
        LLM(tmp_path / PARTS[0].name)
    shutil.copy(PARTS[1], tmp_path / PARTS[-1].name)
    with pytest.raises(ModelError, match="does not fit the other parts"):
        LLM(tmp_path / PARTS[0].name)
    with pytest.raises(ModelError, match=f"is one of {len(PARTS)} parts, but 1 were found"):
        LLM(shutil.copy(PARTS[0], tmp_path / "renamed.gguf"))


def test_a_type_picks_one_file_of_a_folder(tmp_path):
    for name in ("m-Q4_K_M", "m-IQ4_K_M", "mmproj-Q4_K_M", "a-Q8_0", "b-Q8_0"):
        shutil.copy(GGUFS["qwen2"], tmp_path / f"{name}.gguf")
    assert Source.named(f"{tmp_path}:q4_k_m").gguf == [tmp_path / "m-Q4_K_M.gguf"]
    with pytest.raises(ModelError, match=r"several files of Q8_0: a-Q8_0.gguf, b-Q8_0.gguf"):
        Source.named(f"{tmp_path}:Q8_0")
    with pytest.raises(ModelError, match=r"no GGUF file of 'Q6_K'; it has a-Q8_0.gguf"):
        Source.named(f"{tmp_path}:Q6_K")
    with pytest.raises(ModelError, match=r"give a file in it, such as .*a-Q8_0\.gguf"):
        Source.named(tmp_path)
    assert kept_logits(shutil.copy(MIXED, tmp_path / "sha256-0")).equal(kept_logits(MIXED))
    with pytest.raises(ModelError, match="there is no file"):
        Source.named(tmp_path / "absent.gguf")


def test_its_own_tokenizer_and_template_are_used():
    tokenizer = Tokenizer(Source.named(MIXED))
    original = sentencepiece.SentencePieceProcessor(model_file=str(MIXED.with_suffix(".model")))
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *original.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text)) == text
    chat = [{"role": "user", "content": "race"}]
    assert tokenizer.pretrained.apply_chat_template(chat, tokenize=False) == "<s><user>race<end>"
    assert LLM(MIXED).input_processor.defaults.eos_token_ids == {2}


@pytest.mark.parametrize(("model", "splitting"), [(SMOLLM, "smollm"), (GPT2, "gpt-2")])
def test_a_byte_level_vocabulary_gives_the_originals_ids(tmp_path, model, splitting):
    original = Tokenizer(Source.named(model))
    ids = range(original.backend.get_vocab_size())
    keys = {
        "model": "gpt2",
        "pre": splitting,
        "tokens": list(map(original.backend.id_to_token, ids)),
        "token_type": [3 if token in original.special_tokens else 1 for token in ids],
        "merges": list(map(" ".join, json.loads(original.backend.to_str())["model"]["merges"])),
    }
    keys = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    source = Source.named(rewritten(GGUFS["qwen2"], tmp_path / "bpe.gguf", keys))
    ours, ends = Tokenizer(source), read_defaults(source.folder).eos_token_ids
    assert original.pretrained.eos_token_id in ends  # though the file names none
    assert ours.special_tokens == original.special_tokens
    for text in (*TEXTS, "a<|endoftext|> b"):
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == original.decode(original.encode(text))


def test_an_unknown_splitting_is_refused_unless_there_is_another_tokenizer(tmp_path, scripted):
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}
    file = rewritten(MIXED, tmp_path / "new.gguf", keys)
    with pytest.raises(ModelError, match=r"new\.gguf.*the splitting 'new'.*--tokenizer"):
        LLM(file)
    assert (
        LLM(file, tokenizer=scripted).generate("count", SamplingParams(max_tokens=1))[0].token_ids
    )


ROW = np.zeros((1, 32), np.float32), None
ODD_TYPE = np.zeros((1, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS
NO_NUMBER = np.full((32, 34), 0xFF, np.uint8), gguf.GGMLQuantizationType.Q8_0


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "its architecture is 'mamba'"),
        ({"qwen2.rope.scaling.attn_factor": 2.0}, {}, "attn_factor is 2.0"),
        ({"general.type": "adapter"}, {}, "it holds 'adapter'"),
        ({"qwen2.block_count": None}, {}, "lacks 'qwen2.block_count'"),
        ({"qwen2.block_count": 2}, {}, "lacks 'blk.1.attn_k.bias'"),
        ({"qwen2.feed_forward_length": 96}, {}, r"blk.0.ffn_gate.weight has shape \[64, 32\]"),
        ({}, {"blk.0.ffn_down.weight": None}, "lacks 'blk.0.ffn_down.weight'"),
        ({}, {"blk.0.attn_sinks.weight": ROW}, "has 'blk.0.attn_sinks.weight'"),
        ({}, {"blk.0.attn_q.weight": ROW}, r"blk.0.attn_q.weight has shape \[1, 32\]"),
        ({}, {"blk.0.attn_q.weight": ODD_TYPE}, "'blk.0.attn_q.weight' has the type IQ2_XXS"),
        ({}, {"blk.0.attn_q.weight": NO_NUMBER}, "blk.0.attn_q.weight has a scale that is not"),
    ],
)
def test_what_does_not_fit_is_named_with_the_file(tmp_path, keys, tensors, message):
    with pytest.raises(ModelError, match=rf"odd\.gguf.*{message}"):
        LLM(rewritten(GGUFS["qwen2"], tmp_path / "odd.gguf", keys, tensors))


def test_a_file_that_is_cut_or_damaged_anywhere_is_refused(tmp_path):
    whole, file = MIXED.read_bytes(), tmp_path / "cut.gguf"
    file.write_bytes(whole[:-40])
    with pytest.raises(ModelError, match=r"cut\.gguf, the tensor 'blk\.1\..*cut short"):
        LLM(file)
    endless = [whole[:at] + struct.pack("<Q", 2**63) + whole[at + 8 :] for at in (8, 16, 24)]
    for content in [*(whole[:size] for size in range(0, 9000, 97)), *endless, b"<html>"]:
        file.write_bytes(content)
        with pytest.raises(ModelError, match=r"cut\.gguf.*fetch it again"):
            read_model([file])
