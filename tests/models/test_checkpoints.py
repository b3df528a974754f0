"""Checkpoints as they are published load, and broken ones are refused by name."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import LLM, InvalidOptionError, ModelError, SamplingParams
from headrace.engine.export import export_model
from headrace.options import SourceOptions
from headrace.store.source import Source
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from tests.support.checkpoints import (
    edit_json,
    edit_tensors,
    oracle,
    piece_ids,
    tiny_llama,
    tiny_model,
)
from tests.support.engines import distance


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def output(folder):
    return LLM(folder).generate([[5, 6]], SamplingParams(max_tokens=5, logprobs=0))


@pytest.mark.parametrize("model_type", ["llama", "cohere2"])
def test_the_index_decides_and_a_bad_shard_is_named(tmp_path, model_type):
    whole, folder = tiny_model(tmp_path / "whole", model_type), tmp_path / "sharded"
    oracle(whole).bfloat16().save_pretrained(folder, max_shard_size="50KB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    zeros = {name: 0 * tensor for name, tensor in load_file(whole / "model.safetensors").items()}
    for stray in ("model.safetensors", "consolidated.safetensors"):
        save_file(zeros, folder / stray)
    assert output(folder) == output(whole)
    os.truncate(shards[1], 5000)
    with pytest.raises(ModelError, match=f"cannot read .*{shards[1].name}"):
        LLM(folder)
    shards[1].unlink()
    with pytest.raises(ModelError, match=f"has no {shards[1].name}"):
        LLM(folder)


@pytest.mark.parametrize("model_type", ["llama", "cohere2"])
@pytest.mark.parametrize("form", ["zip", "old", "shards"])
def test_pickled_weights_load(tmp_path, model_type, form):
    folder = tiny_model(tmp_path, model_type)
    expected, tensors = output(folder), load_file(folder / "model.safetensors")
    if form == "shards":
        homes = {name: f"part-{number % 2}.bin" for number, name in enumerate(tensors)}
        for file in set(homes.values()):
            torch.save({n: t for n, t in tensors.items() if homes[n] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text('{"metadata": {}}')
        edit_json(folder / "pytorch_model.bin.index.json", weight_map=homes)
    else:
        zipped = form == "zip"
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert output(folder) == expected


@pytest.mark.parametrize("model_type", ["gpt2", "cohere2"])
def test_tensors_may_start_at_any_byte_of_their_file(tmp_path, model_type):
    aligned = tiny_model(tmp_path / "aligned", model_type, torch.float32)
    file = shutil.copytree(aligned, tmp_path / "shifted") / "model.safetensors"
    content = file.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header, tensors = content[8 : 8 + length], content[8 + length :]
    file.write_bytes((length + 1).to_bytes(8, "little") + header + b" " + tensors)
    assert output(file.parent) == output(aligned)


def test_a_pickle_that_would_run_code_is_refused(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="has no weights"):
        LLM(folder)
    torch.save({"lm_head.weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"pytorch_model\.bin: it holds more than plain tensors"):
        LLM(folder)
    assert not (folder / "ran").exists()


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = {
    "no head": lambda tensors: None,
    "a copy": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
    "only the head": lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
    "another head": lambda tensors: tensors.update({HEAD: -tensors[EMBEDDING]}),
    "no prefix": lambda tensors: {n.removeprefix("model."): t for n, t in tensors.items()},
}


@pytest.mark.parametrize("case", TIED)
def test_tied_embeddings(tmp_path, case, caplog):
    folder = edit_tensors(tiny_llama(tmp_path / "model", tie_word_embeddings=True), TIED[case])
    assert distance(folder, oracle(folder)) < 1e-3 and "Warning" not in caplog.text
    export_model(Source.named(folder), tmp_path / "export")
    assert output(tmp_path / "export") == output(folder)


def test_an_untied_model_without_a_head_is_refused(folder):
    with pytest.raises(ModelError, match=r"lacks 'lm_head\.weight'"):
        LLM(edit_tensors(folder, lambda tensors: tensors.__delitem__(HEAD)))


def test_an_unexpected_tensor_is_reported_but_not_an_old_buffer(folder, caplog):
    names = ["model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    LLM(edit_tensors(folder, lambda tensors: tensors.update({n: torch.ones(2) for n in names})))
    assert f"the checkpoint has '{names[0]}', which" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel"}, "type is 'novel', which neither"),
        ({"model_type": None}, "model_type in .* is None"),
        ({"hidden_size": "wide"}, "cannot use .*config.json.*hidden_size"),
        ({"quantization_config": {"quant_method": "hqq"}}, "has the method 'hqq'"),
        ({"num_hidden_layers": 3}, "lacks 'model.layers.2.input_layernorm.weight'.* and 6 more"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[100, 72\].*\[64, 72\]"),
    ],
)
def test_a_configuration_that_cannot_run_is_refused(folder, config, message):
    edit_json(folder / "config.json", **config)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_file_cut_short_is_named(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size - 20)
    with pytest.raises(ModelError, match=f"cannot read .*{name}"):
        LLM(folder)


def test_a_tokenizer_and_a_template_from_elsewhere_are_used_and_exported(tiny, scripted, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("<system>{{ messages[0].content }}", encoding="utf-8-sig")
    [result] = LLM(tiny, tokenizer=scripted).generate("count", SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == piece_ids("<s>", "▁count")
    for given in (template, "<system>{{ messages[0].content }}"):
        options = {"model": tiny, "tokenizer": scripted, "chat_template": given}
        source = Source.fetch(SourceOptions.resolve(options))
        export_model(source, tmp_path / "export")
        for each in (source, Source.named(tmp_path / "export")):
            ids = ChatTemplate(Tokenizer(each)).encode('[{"role": "user", "content": "!"}]')
            assert ids == piece_ids("<system>", "!")
    with pytest.raises(
        InvalidOptionError, match=r"chat_template is 'chatml', which cannot be read"
    ):
        LLM(tiny, chat_template="chatml")


def test_a_tokenizer_of_another_size_is_reported(scripted, tmp_path, caplog):
    LLM(tiny_llama(tmp_path, vocab_size=100), tokenizer=scripted)
    assert "and the model 100, so it is probably not this model's" in caplog.text


def test_a_tokenizers_own_code_runs_only_when_trusted(scripted, tmp_path):
    folder = shutil.copytree(scripted, tmp_path / "model")
    (folder / "own.py").write_text(
        "import transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass\n"
    )
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    edit_json(folder / "tokenizer_config.json", **own)
    edit_json(folder / "config.json", model_type="internlm2")
    with pytest.raises(ModelError, match="pass --trust-remote-code"):
        Tokenizer(Source.named(folder))
    trusted = Source.fetch(SourceOptions(model=str(folder), trust_remote_code=True))
    assert type(Tokenizer(trusted).pretrained).__name__ == "Own"
