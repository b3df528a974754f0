"""Checkpoints that have a `tokenizer.model` and no `tokenizer.json`."""

import json
from pydoc_data.topics import topics

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from headrace import ModelError
from headrace.store.source import Source
from headrace.text.chat import ChatTemplate
from headrace.text.tokenizer import Tokenizer

TEXTS = [topics["while"], topics["lambda"], "Der Bär aß 龜\n\n  und [WHOLE] 🫠"]


def write(folder, config, **training):
    SentencePieceTrainer.train(
        sentence_iterator=iter((topics["for"] + topics["import"]).splitlines()),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **training,
    )
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


def assert_same(folder, original):
    tokenizer = Tokenizer(Source.named(folder))
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *original.encode(text)]
        assert tokenizer.decode(original.encode(text)) == text
    return tokenizer


def test_llama_2(tmp_path):
    assert_same(
        tmp_path, write(tmp_path, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )


def test_internlm2_needs_none_of_its_own_code(tmp_path):
    config = {
        "tokenizer_class": "InternLM2Tokenizer",
        "auto_map": {"AutoTokenizer": ["own.InternLM2Tokenizer", "own.InternLM2TokenizerFast"]},
        "added_tokens_decoder": {"3": {"content": "<|im_start|>", "special": True}},
        "chat_template": "{{ bos_token }}<|im_start|>{{ messages[0].content }}",
    }
    symbols = ["[UNUSED_TOKEN_0]", "[WHOLE]"]
    original = write(tmp_path, config, add_dummy_prefix=False, user_defined_symbols=symbols)
    ids = ChatTemplate(assert_same(tmp_path, original)).encode(
        '[{"role": "", "content": "a loop"}]'
    )
    assert ids == [1, 3, *original.encode("a loop")]


def test_a_conversion_that_gives_other_ids_is_refused(tmp_path):
    write(tmp_path, {"tokenizer_class": "LlamaTokenizer"}, add_dummy_prefix=False)
    with pytest.raises(ModelError, match="other ids than SentencePiece"):
        Tokenizer(Source.named(tmp_path))
