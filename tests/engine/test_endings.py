"""What ends an answer, and what a model's files say about a request that is silent."""

import json
import logging
import shutil

import pytest
import transformers

from headrace import LLM, SamplingParams
from headrace.engine.defaults import read_defaults
from headrace.engine.export import export_model
from headrace.store.source import Source
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM, edit_json, piece_ids


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<end>", " Hello  world!"), ("!<end> af", " Hello  world"), ("end", " Hello  world! after")],
)
def test_a_stop_string_may_spell_a_whole_special_token(scripted, stop, text):
    params = SamplingParams(stop=stop, ignore_eos=True, max_tokens=6)
    [output] = LLM(scripted).generate("spaces", params)[0].outputs
    assert (output.text, output.stop_reason) == (text, None if stop == "end" else stop)


@pytest.fixture
def fine_tune(scripted, tmp_path):
    """Its configuration knows `</s>` alone, and its script ends in `<end>`."""
    folder = shutil.copytree(scripted, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=piece_ids("</s>"))
    return folder


def reasons(folder, *prompts):
    results = LLM(folder).generate(prompts, SamplingParams(max_tokens=9))
    return [result.finish_reason for result in results]


def test_the_tokenizers_end_token_ends_an_answer_too(fine_tune):
    edit_json(fine_tune / "tokenizer_config.json", eos_token="<end>")
    assert reasons(fine_tune, "spaces", "count") == ["stop", "stop"]


def test_so_does_the_templates_end_of_turn_in_a_chat(fine_tune):
    assert reasons(fine_tune, "<user>a<end> spaces", "spaces") == ["stop", "length"]


@pytest.mark.parametrize(
    "config",
    [{"temperature": 0.6}, {"do_sample": True}, {"do_sample": True, "top_k": 0, "temperature": 2}],
)
def test_sampling_defaults_are_those_of_transformers_and_are_logged(fine_tune, config, caplog):
    (fine_tune / "generation_config.json").write_text(json.dumps(config))
    theirs = transformers.GenerationConfig._get_default_generation_params() | config
    expected = {name: theirs[name] for name in ("temperature", "top_k") if theirs["do_sample"]}
    assert read_defaults(fine_tune).fields == expected
    with caplog.at_level(logging.INFO):
        LLM(fine_tune)
    assert ("sampling with" if expected else "greedy decoding") in caplog.text


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_tokenizer_json_outranks_the_class_that_is_named(tmp_path, named):
    weights = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(Source.named(SMOLLM).folder, tmp_path / "model", ignore=weights)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=named)
    ours = Tokenizer(Source.named(folder))
    file, text = (
        type(ours.backend).from_file(str(folder / "tokenizer.json")),
        "Hello  world\n\n 123e\u0301",
    )
    assert ours.encode(text) == file.encode(text).ids and ours.decode(ours.encode(text)) == text


def test_an_export_keeps_the_template_for_tools(fine_tune, tmp_path):
    (fine_tune / "additional_chat_templates").mkdir()
    (fine_tune / "additional_chat_templates" / "tool_use.jinja").write_text(
        "{{ tools | tojson }}{{ messages | tojson }}"
    )
    export_model(Source.named(fine_tune), tmp_path / "export")
    messages = json.dumps([{"role": "user", "content": "Hello"}])
    for tools in ("", '[{"name": "now"}]'):
        source, export = (
            Tokenizer(Source.named(each)) for each in (fine_tune, tmp_path / "export")
        )
        ids = ChatTemplate(export).encode(messages, tools)
        assert ids == ChatTemplate(source).encode(messages, tools)
        assert ('"role"' in export.decode(ids)) == bool(tools)
